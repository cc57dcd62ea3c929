"""A row as a question with its expected answer, and a model's reply to it."""

import json
from dataclasses import dataclass, replace

from shared.data.reasoning import without_reasoning
from shared.data.rows import Message, Row, UnusableRowError
from shared.evaluation.parsing import Call, as_call, tool_calls


def calls_of(message: Message) -> list[Call]:
    return [as_call(call["function"]) for call in message.get("tool_calls") or ()]


def _as_text(text: str, calls: list[Call]) -> str:
    return "\n".join(filter(None, [text, *(json.dumps(call, ensure_ascii=False) for call in calls)]))


@dataclass(frozen=True)
class Question:
    row: Row  # ends with the expected answer, and marks no other as trained

    @classmethod
    def of(cls, row: Row, about_calls: bool = False) -> "Question":
        """Ask for the row's last answer, or with `about_calls` for its first that calls a tool."""
        if not row.messages:
            raise UnusableRowError("it is plain text or token ids, with no answer to compare")
        first_user = next(at for at, turn in enumerate(row.messages) if turn["role"] == "user")
        trained = (at for at, turn in enumerate(row.messages) if turn["role"] == "assistant" and turn.get("weight", 1))
        answers = [at for at in trained if at > first_user]
        if not answers:
            raise UnusableRowError("it has no answer")
        asked = next((at for at in answers if about_calls and "tool_calls" in row.messages[at]), answers[-1])
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row.messages[:asked]]
        return cls(replace(row, messages=[*context, row.messages[asked]]))

    @property
    def messages(self) -> list[Message]:
        return self.row.messages or []

    @property
    def unanswered(self) -> Row:
        return replace(self.row, messages=self.messages[:-1])

    @property
    def prompt(self) -> str:
        """The turn that is answered."""
        return str(self.messages[-2]["content"])

    @property
    def expected(self) -> str:
        """The answer without its reasoning, and with a line of JSON for each call."""
        return _as_text(without_reasoning(self.messages[-1]["content"]), calls_of(self.messages[-1]))

    @property
    def tool_names(self) -> list[str]:
        tools = (tool.get("function", tool) for tool in self.row.tools or () if isinstance(tool, dict))
        return [str(tool["name"]) for tool in tools if isinstance(tool, dict) and tool.get("name")]

    @property
    def calls(self) -> list[Call]:
        return calls_of(self.messages[-1]) or tool_calls(self.expected)[0]


@dataclass
class Reply:
    text: str
    stopped: bool  # by itself
    tokens: int
    calls: list[Call] | None = None  # those that a server has parsed
    reference: str = ""  # the expected answer as the model's template spells it
    loss: float = 0  # summed over the expected answer
    loss_tokens: int = 0
    kl: float = 0
    kl_tokens: int = 0
    seconds: float = 0  # its share of its batch's

    @property
    def answer(self) -> str:
        return _as_text(self.text.strip(), self.calls or [])
