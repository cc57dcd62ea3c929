from tests.integration.conftest import cache, debian_tools, programs  # noqa: F401
