"""GGUF, the format of llama.cpp. See docs/quantized.md."""
