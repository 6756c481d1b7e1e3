"""Drafting from what the target has written and predicted before."""
