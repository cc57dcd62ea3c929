"""A plugin that runs inside SGLang."""
