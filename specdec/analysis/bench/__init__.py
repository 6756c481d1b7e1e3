"""Measures methods against plain decoding, and reports the result."""
