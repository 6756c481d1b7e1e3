"""From prompts to results: input checks, scheduling, stepping through rounds, scoring text."""
