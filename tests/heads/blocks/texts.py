"""The tokens that `write.py` gave the reference packages."""

VOCAB, ANCHOR, NEW_TOKENS = 32, 11, 24
TEXT = [(7 * i * i + 3 * i) % 31 for i in range(18)]
PROMPTS = [[(5 * row * i + row + i * i) % 31 for i in range(6)] for row in range(1, 5)]
