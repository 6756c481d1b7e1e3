"""The `specdec` command. Only this package reads flags or prints."""
