"""What users bring: prompt files, chat messages and audio, and keeping their text as text."""
