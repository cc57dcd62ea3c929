"""The GGUF format: container, block types, rotation, and the mapping from transformers."""
