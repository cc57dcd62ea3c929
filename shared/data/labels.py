"""Answers that come from a small set of classes."""

import re
from collections.abc import Sequence

from shared.data.reasoning import without_reasoning
from shared.data.rows import Row

MOST_LABELS = 200
_MOST_WORDS, _MOST_CHARACTERS = 6, 80
_ENCLOSED = re.compile(r"""["'`*\u201c\u2018]+(.*?)[.!]*["'`*\u201d\u2019]+""")


def as_label(text: str) -> str:
    """An answer without letter case, quotes, bold type or a full stop."""
    label = " ".join(text.casefold().split()).rstrip(".!")
    enclosed = len(label) <= 2 * _MOST_CHARACTERS and _ENCLOSED.fullmatch(label)
    return (enclosed[1].strip() if enclosed else label) or text.strip()


def answer_of(row: Row) -> str:
    """The text of a chat's last turn, if that is an answer."""
    return without_reasoning(row.last_answer["content"]) if row.messages and row.last_answer else ""


def are_labels(answers: Sequence[str]) -> bool:
    """Whether the answers are short, and few enough to recur."""
    labels = set(map(as_label, answers))
    is_short = all(0 < len(label.split()) <= _MOST_WORDS and len(label) <= _MOST_CHARACTERS for label in labels)
    return is_short and 2 <= len(labels) <= min(MOST_LABELS, len(answers) / 2)
