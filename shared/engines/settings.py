"""The settings of a job that starts a serving engine or talks to one."""

import shlex
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from shared.config.settings import JobSettings
from shared.redaction import HIDDEN_PATH, holds_secret, public_url

API_KEY_VARIABLE = "STROP_API_KEY"


def check_url(address: str, flag: str) -> None:
    try:
        url = urlsplit(address)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{flag} is not a URL such as http://127.0.0.1:30000.")
    if set(address) & set("@?#"):
        raise ValueError(f"{flag} is recorded, so it takes no password, query or #. Use {API_KEY_VARIABLE}.")
    if url.path == HIDDEN_PATH:
        raise ValueError(f"The path of {flag} was not recorded, as it may hold a key. Give {flag} again.")


def check_arguments(text: str, flag: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError(f"{flag} has a quote that is not closed.") from None
    for number, word in enumerate(words, 1):
        if holds_secret(word):
            raise ValueError(
                f"Word {number} of {flag} looks like a key, a password or a URL with one, and these arguments are "
                "recorded. Give the engine its secret in an environment variable, or start it yourself and name it "
                "with --server."
            )
    return words


class ServerSettings(JobSettings):
    HEADING = "server"

    server: str | None = Field(None, min_length=1)
    """The URL of a running engine, such as http://127.0.0.1:30000."""
    api_key_file: str | None = Field(None, min_length=1)
    """A file with that engine's API key. Default: the variable STROP_API_KEY."""
    request_minutes: float = Field(15, gt=0)
    """How long one request may take, to the last byte of its reply."""

    # These check the whole model and not a field, because a field's error would quote its value.
    @model_validator(mode="after")
    def _plain_url(self) -> Self:
        if self.server:
            check_url(self.server, "--server")
        return self

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | {"server": self.server and public_url(self.server)}


class EngineSettings(ServerSettings):
    engine_args: str = ""
    """More arguments for an engine that the job starts, as in a shell: --engine-args='--mem-fraction-static 0.8'."""
    start_minutes: float = Field(30, gt=0)
    """How long an engine may take to get ready."""

    @model_validator(mode="after")
    def _plain_arguments(self) -> Self:
        if check_arguments(self.engine_args, "--engine-args") and self.server:
            raise ValueError("--engine-args is for an engine that the job starts. Leave out that or --server.")
        return self
