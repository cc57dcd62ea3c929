from tests.integration.conftest import cache, debian_tools, llama_cpp_programs, ollama_programs, programs  # noqa: F401
