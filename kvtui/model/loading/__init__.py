"""Finding checkpoints, and loading their weights onto a device."""
