"""The settings of a job that starts a serving engine or talks to one."""

import shlex
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from shared.settings import JobSettings

API_KEY_VARIABLE = "STROP_API_KEY"


class EngineSettings(JobSettings):
    server: str | None = Field(None, min_length=1)
    """The URL of a running engine, such as http://127.0.0.1:30000."""
    api_key_file: str | None = Field(None, min_length=1)
    """A file with that engine's API key. Default: the variable STROP_API_KEY."""
    engine_args: str = ""
    """More arguments for an engine that the job starts, as in a shell: --engine-args='--mem-fraction-static 0.8'."""
    start_minutes: float = Field(30, gt=0)
    """How long an engine may take to get ready."""
    request_minutes: float = Field(15, gt=0)
    """How long one request may take."""

    # These check the whole model and not a field, because a field's error would quote its value.
    @model_validator(mode="after")
    def _plain_url(self) -> Self:
        try:
            url = urlsplit(self.server or "http://localhost")
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("--server is not a URL such as http://127.0.0.1:30000.")
        if url.username or url.password or url.query:
            raise ValueError(f"--server is recorded, so it takes no password or query. Use {API_KEY_VARIABLE}.")
        return self

    @model_validator(mode="after")
    def _plain_arguments(self) -> Self:
        try:
            names = [word.partition("=")[0].replace("_", "-") for word in shlex.split(self.engine_args)]
        except ValueError:
            raise ValueError("--engine-args has a quote that is not closed.") from None
        if any(name.startswith("--") and name.endswith(("api-key", "hf-token", "password")) for name in names):
            raise ValueError(
                "--engine-args is recorded, so it takes no key. Start that engine yourself, and name it with --server."
            )
        if names and self.server:
            raise ValueError("--engine-args is for an engine that the job starts. Leave out that or --server.")
        return self

    def engine_to_start(self) -> str | None:
        """The engine that Make installs before the job runs."""
        raise NotImplementedError
