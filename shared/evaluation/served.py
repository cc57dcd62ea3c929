"""A model behind an OpenAI-compatible server, which applies its own template."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.pool import ThreadPool
from typing import Any

from shared.data.rows import Message, Row
from shared.data.template import Switches
from shared.engines.client import Client, RequestError, retrying
from shared.errors import InputError, did_you_mean
from shared.evaluation.questions import Question, Reply, calls_of

_ROUTE, _RETRIES = "/v1/chat/completions", 5


def _openai_messages(messages: list[Message]) -> list[Message]:
    """Turns with the keys that the API knows, arguments as JSON text, and an id for each call and its result."""
    sent, unanswered = [], list[str]()
    for number, message in enumerate(messages):
        turn: Message = {key: message[key] for key in ("role", "content", "name", "tool_call_id") if key in message}
        for index, call in enumerate(message.get("tool_calls", ())):
            arguments = call["function"]["arguments"]
            function = call["function"] | {
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)
            }
            turn.setdefault("tool_calls", []).append(
                {"id": f"call{number:03}{index:02}"} | call | {"function": function}
            )
            unanswered.append(turn["tool_calls"][-1]["id"])
        if turn["role"] == "tool" and unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0))
        sent.append(turn)
    return sent


class ServedModel:
    def __init__(self, client: Client, wanted: str | None, switches: Switches, flag: str = "--served-model") -> None:
        """`wanted` names one of the server's models, and is needed where it lists several."""
        listed = [str(each.get("id")) for each in client.models()]
        if wanted not in listed and (wanted or len(listed) > 1):
            hint = did_you_mean(wanted or "", listed)
            raise InputError(f"{client.url} serves {', '.join(listed):.300}. Name one with {flag}.{hint}")
        self._client, self._switches, self.served_name = client, switches, wanted or listed[0]
        self.name, self.lost = f"{self.served_name} at {client.url}", ""

    def loaded(self) -> AbstractContextManager["ServedModel"]:
        return nullcontext(self)

    def _request(self, chat: Row, room: int, temperature: float) -> dict[str, Any]:
        optional = {"tools": chat.tools, "chat_template_kwargs": {**self._switches, **(chat.template_kwargs or {})}}
        body = {"model": self.served_name, "messages": _openai_messages(chat.messages or [])}
        return body | {"max_tokens": room, "temperature": temperature} | {key: x for key, x in optional.items() if x}

    def _complete(self, chat: Row, room: int) -> Reply:
        def ask() -> Reply:
            reply = self._client.post(_ROUTE, self._request(chat, room, 0))
            try:
                choice, tokens = reply["choices"][0], (reply.get("usage") or {}).get("completion_tokens") or 0
                text, reason = choice["message"].get("content") or "", choice.get("finish_reason")
                if isinstance(text, str) and reason not in ("abort", "error"):
                    return Reply(text, reason != "length", tokens, calls_of(choice["message"]))
            except (LookupError, TypeError, AttributeError):
                pass
            raise RequestError(f"{self._client.url}{_ROUTE} sent no whole chat completion")

        try:
            return retrying(ask, _RETRIES)
        except RequestError as error:
            if error.may_pass:
                raise
            raise InputError(
                f"{chat.where}: {error}. Mend the row or the server, or lower --max-new-tokens."
            ) from error

    def answer(self, questions: list[Question], room: int) -> list[Reply]:
        return self.complete_all([question.unanswered for question in questions], room)

    def complete_all(self, chats: list[Row], room: int) -> list[Reply]:
        start = time.perf_counter()
        with ThreadPool(len(chats)) as pool:
            replies = pool.map(lambda chat: self._complete(chat, room), chats)
        for reply in replies:
            reply.seconds = (time.perf_counter() - start) / len(replies)
        return replies

    def stream(self, chat: Row, room: int, temperature: float) -> Iterator[str]:
        for event in self._client.events(_ROUTE, self._request(chat, room, temperature) | {"stream": True}):
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or choice.get("message") or {}
                yield delta.get("content") or ""
                for call in delta.get("tool_calls") or ():
                    name, arguments = map((call.get("function") or {}).get, ("name", "arguments"))
                    yield (f"{name} " if name else "") + str(arguments or "")

    def as_turn(self, text: str) -> Message:
        return {"role": "assistant", "content": text}
