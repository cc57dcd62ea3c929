"""Find which heads need the whole context, prove a split KV cache correct, and time it against dense."""
