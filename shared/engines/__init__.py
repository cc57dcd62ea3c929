"""SGLang and vLLM: installing them, starting and stopping them, and talking to them."""
