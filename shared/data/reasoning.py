"""The marks that a chat template puts around a model's reasoning."""

import re
from typing import NamedTuple

from shared.data.rows import UnusableRowError

_TAG = re.compile(r"</?((?:\w+[:_])?(?:think|thinking|thought|reasoning))>")
_OTHER_MARKS = {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
_ENDS = (*_OTHER_MARKS.values(), "<|channel|>final<|message|>")
_ANY_END = re.compile("|".join([_TAG.pattern.replace("</?(", "</(?:"), *map(re.escape, _ENDS)]))


def opens_reasoning(text: str) -> bool:
    return bool(_TAG.match(text.lstrip())) or text.lstrip().startswith((*_OTHER_MARKS, "<|channel|>analysis"))


def without_reasoning(text: str) -> str:
    """What follows the reasoning in an answer, whichever model's marks that has. Nothing if it never ends."""
    answer = _ANY_END.split(text)[-1].strip()
    return "" if opens_reasoning(answer) else answer


class ReasoningMarks(NamedTuple):
    start: str = "<think>"
    end: str = "</think>"

    @classmethod
    def of(cls, template: str) -> "ReasoningMarks":
        """The marks that a template's source has, or else the usual ones."""
        tags = [cls(f"<{name}>", f"</{name}>") for name in reversed(_TAG.findall(template))]
        others = [cls(start, end) for start, end in _OTHER_MARKS.items() if start in template]
        return next(iter(others + tags), cls())

    def split(self, text: str) -> tuple[str, str]:
        """A reply's reasoning, which the prompt may have opened, and its answer, as a server parts them."""
        reasoning, _, answer = text.partition(self.end)
        return reasoning.split(self.start, 1)[-1].strip("\n"), answer.lstrip("\n")

    def continue_prompt(self, prompt: str, answer: str, before_answer: str) -> str:
        """Fit an answer to a prompt that opens the reasoning: it must not open it again, and must close it.

        `before_answer` is the template's text before a plain answer in a finished chat.
        """
        if not prompt.rstrip().endswith(self.start):
            return answer
        if self.end in answer:
            return self._without_start(answer)
        if self._without_start(answer) != answer:
            raise UnusableRowError(f"its {self.start} is never closed")
        if before_answer.rstrip().endswith(self.end):
            return before_answer[before_answer.rindex(self.end) :] + answer
        return (f"\n{self.end}\n\n" if prompt.endswith("\n") else self.end) + answer

    def _without_start(self, answer: str) -> str:
        opens = answer.lstrip().startswith(self.start)
        return answer.partition(self.start)[2].lstrip("\n") if opens else answer
