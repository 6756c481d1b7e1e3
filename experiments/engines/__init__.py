"""The libraries that `peers.py` compares. Each module has an `Engine`, run in its own process."""
