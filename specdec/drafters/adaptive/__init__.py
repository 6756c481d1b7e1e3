"""Choosing the drafter and the draft length from measured costs."""
