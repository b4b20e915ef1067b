"""What the package `kvtui` exports."""
