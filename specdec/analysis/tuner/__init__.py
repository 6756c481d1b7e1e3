"""Predicts what a set-up gains by simulation, and searches for the fastest."""
