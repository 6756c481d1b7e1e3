"""One file for each thing to train."""
