"""From what users pass as a prompt to token ids, for decoding, training and analysis alike."""
