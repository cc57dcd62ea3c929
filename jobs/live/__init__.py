"""Train the weights of a model in place while SGLang or vLLM serves it."""
