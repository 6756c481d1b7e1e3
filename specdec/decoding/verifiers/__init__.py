"""Verification rules, one file each. Users import them from `specdec.verifiers`."""
