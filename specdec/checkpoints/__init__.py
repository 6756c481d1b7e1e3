"""Reading and writing checkpoints: the hub, safetensors, adapters, families and heads."""
