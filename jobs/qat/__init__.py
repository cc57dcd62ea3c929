"""Distil a model into a ternary GGUF that llama.cpp runs."""
