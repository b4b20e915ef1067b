"""How close the answers are to an exact reference."""
