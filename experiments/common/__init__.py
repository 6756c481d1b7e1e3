"""The harness that the launchers share. `launcher.launch` is its entry point."""
