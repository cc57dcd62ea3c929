"""Quantise a model into the best GGUF of a given size, down to ternary."""
