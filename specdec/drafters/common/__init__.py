"""What several drafters share: the draft's KV cache, tree growth and acceptance estimates."""
