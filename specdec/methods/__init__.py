"""The registry of named methods, and the set-up that flags and config files share."""
