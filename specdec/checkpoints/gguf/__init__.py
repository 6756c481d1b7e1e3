"""GGUF, the format of llama.cpp. See docs/models.md."""
