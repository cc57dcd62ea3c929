"""Requests to an engine. The API key goes into their header and nowhere else."""

import json
import os
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, TypeVar

import httpx

from shared.engines.settings import API_KEY_VARIABLE, ServerSettings
from shared.errors import InputError, OutsideError
from shared.files import read_text
from shared.logs import logger
from shared.redaction import public_url

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_LONGEST_WAIT_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 300
_Result = TypeVar("_Result")


class RequestError(OutsideError):
    """A request failed. `status` is the HTTP status, or None where there was no usable reply."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500


class NotListeningError(RequestError):
    """No connection could be made."""


class ForbiddenError(InputError):
    """The status 403. It is about the API key, unless the same key gets other requests through."""


def retrying(
    request: Callable[[], _Result], retries: int, may_pass: Callable[[RequestError], bool] | None = None
) -> _Result:
    """Repeat a request whose failure may pass, after growing waits or as long as the server asks."""
    for attempt in range(retries):
        try:
            return request()
        except RequestError as error:
            if not (may_pass(error) if may_pass else error.may_pass):
                raise
            backoff = min(_LONGEST_WAIT_SECONDS, 2 ** min(attempt, 10)) * random.uniform(0.5, 1)
            time.sleep(max(backoff, min(error.retry_after, _LONGEST_RETRY_AFTER_SECONDS)))
    return request()


def _retry_after(headers: httpx.Headers) -> float:
    """The seconds that Retry-After asks for. A date counts from the server's own clock, where it sends that."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError, OverflowError):
        then, now = parsedate_tz(value), parsedate_tz(headers.get("Date"))
        if then:
            return mktime_tz(then) - (mktime_tz(now) if now else time.time())
    return 0


def api_key(settings: ServerSettings) -> str:
    key = os.environ.get(API_KEY_VARIABLE, "")
    if settings.api_key_file:
        try:
            key = read_text(Path(settings.api_key_file).expanduser())
        except (OSError, InputError):
            # Its name is not repeated, in case that is the key itself.
            raise InputError("--api-key-file cannot be read. Name a text file that holds only the key.") from None
    if not all("!" <= character <= "~" for character in key.strip()) or (settings.api_key_file and not key.strip()):
        raise InputError("The API key must be one line of ASCII without spaces.")
    return key.strip()


class Client:
    def __init__(self, url: str, key: str = "", seconds: float = 900) -> None:
        """`seconds` is the time that a whole reply may take."""
        self._address, self.key, self._seconds = url.rstrip("/").removesuffix("/v1"), key, seconds
        self.url = public_url(self._address)  # for messages
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # An engine may close an idle connection just as it is used again.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            trust_env=httpx.URL(url).host not in _LOOPBACK,  # a proxy cannot reach this machine's loopback
        )

    def get(self, route: str, seconds: float = 10) -> Any:
        return self._request("GET", route, None, seconds)

    def models(self, retries: int = 5) -> list[dict[str, Any]]:
        """What the server lists. One that is still loading gets more tries, and a wrong address does not."""

        def may_pass(error: RequestError) -> bool:
            return error.may_pass and not isinstance(error, NotListeningError)

        try:
            listed = retrying(lambda: self.get("/v1/models"), retries, may_pass)
        except RequestError as error:
            raise OutsideError(f"{error}. Start the server, or check --server.") from error
        served = listed.get("data") if isinstance(listed, dict) else None
        if not (isinstance(served, list) and served and all(isinstance(each, dict) for each in served)):
            raise InputError(f"{self.url}/v1/models lists no model. Name an OpenAI-compatible server with --server.")
        return served

    def post(self, route: str, body: Any = None, retries: int = 0) -> Any:
        return retrying(lambda: self._request("POST", route, body, self._seconds), retries)

    def _request(self, method: str, route: str, body: Any, seconds: float) -> Any:
        """The reply's JSON, or its text if it is not meant as JSON."""
        where = f"{self.url}{route}"
        logger.debug(f"{method} {where}")
        try:
            reply, text = self._exchange(method, route, body, min(seconds, threading.TIMEOUT_MAX))
        except (queue.Empty, httpx.ReadTimeout):
            raise RequestError(f"{where} sent no whole reply within {seconds:g} s") from None
        except httpx.HTTPError as error:
            kind = NotListeningError if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) else RequestError
            raise kind(f"{where} did not answer ({type(error).__name__})") from None
        return self._document(reply, text, where)

    def events(self, route: str, body: Any) -> Iterator[Any]:
        """Yield the server-sent events of a streamed reply, or the whole reply if the server does not stream."""
        where, timeout = f"{self.url}{route}", httpx.Timeout(self._seconds, connect=10)
        try:
            with self._http.stream("POST", self._address + route, json=body, timeout=timeout) as reply:
                if "event-stream" not in reply.headers.get("Content-Type", ""):
                    yield self._document(reply, "".join(reply.iter_text()), where)
                    return
                for line in reply.iter_lines():
                    if line.startswith("data:") and line[5:].strip() != "[DONE]":
                        yield self._document(reply, line[5:], where)
        except httpx.HTTPError as error:
            raise RequestError(f"{where} did not answer ({type(error).__name__})") from None

    def _document(self, reply: httpx.Response, text: str, where: str) -> Any:
        status, retry_after = reply.status_code, _retry_after(reply.headers)
        if status in (401, 403):
            raise (ForbiddenError if status == 403 else InputError)(
                f"{self.url} {'refuses the' if self.key else 'wants an'} API key. "
                f"Put it in {API_KEY_VARIABLE}, or in a file named by --api-key-file."
            )
        if not reply.is_success:
            raise RequestError(f"{where} answered {status}: {self._quote(text)}", status, retry_after)
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            if text.lstrip().startswith(("{", "[")):
                raise RequestError(f"{where} sent a reply that is cut short") from None
            return text
        # A gateway that has already sent its 200 can report a failure only in the body.
        if isinstance(document, dict) and (document.get("error") or document.get("object") == "error"):
            raise RequestError(f"{where} sent an error: {self._quote(text)}", retry_after=retry_after)
        return document

    def _exchange(self, method: str, route: str, body: Any, seconds: float) -> tuple[httpx.Response, str]:
        """Raises queue.Empty after `seconds`. httpx limits only each read, so a thread reads and this one waits."""
        outcome: queue.SimpleQueue[tuple[httpx.Response, str] | Exception] = queue.SimpleQueue()
        deadline, timeout = time.monotonic() + seconds, httpx.Timeout(seconds, connect=10)

        def read() -> None:
            try:
                with self._http.stream(method, self._address + route, json=body, timeout=timeout) as reply:
                    pieces = []
                    for piece in reply.iter_text():
                        if time.monotonic() > deadline:
                            return  # closing the connection stops the server's work too
                        pieces.append(piece)
                outcome.put((reply, "".join(pieces)))
            except Exception as error:  # raised again below
                outcome.put(error)

        threading.Thread(target=read, daemon=True).start()
        result = outcome.get(timeout=seconds)
        if isinstance(result, Exception):
            raise result
        return result

    def _quote(self, text: str) -> str:
        for secret in filter(None, [self.key, httpx.URL(self._address).path.strip("/")]):
            text = text.replace(secret, "[hidden]")
        return text.strip()[:300]


def connect(settings: ServerSettings, url: str, key_file: str | Path | None = None) -> Client:
    """A client with the user's API key, or with that in `key_file` for an engine that a job has started."""
    key = read_text(Path(key_file)) if key_file else api_key(settings)
    return Client(url, key, 60 * settings.request_minutes)
