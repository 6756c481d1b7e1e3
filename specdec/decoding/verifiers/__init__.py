"""Rules of acceptance, one file each. Users import them from `specdec.verifiers`."""
