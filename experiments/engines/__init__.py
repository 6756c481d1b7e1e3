"""What it takes to run other engines beside specdec: their servers, and GGUF files."""
