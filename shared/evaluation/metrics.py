"""What makes an answer right, and which of those rules suits a set of rows."""

import inspect
import re
import runpy
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from shared.data.labels import are_labels, as_label
from shared.data.reasoning import without_reasoning
from shared.data.rows import Row, UnusableRowError
from shared.errors import InputError, did_you_mean
from shared.evaluation import parsing
from shared.evaluation.questions import Question, Reply

_MOST_ROWS, _SOME_ROWS = 0.9, 0.2
_SHORT_WORDS, _SHORT_CHARACTERS = 6, 60
_MOST_NUMERIC_LABELS = 5  # as in a rating
_FINAL_NUMBER = re.compile(r"(?i)(####|answer( is)?:?|\\boxed\{)\s*\$?-?\d[\d,./]*\W*$")

Scorer = Callable[[Question, Reply], bool]


def _text(reply: Reply) -> str:
    return without_reasoning(reply.answer)


def _exact(question: Question, reply: Reply) -> bool:
    return _text(reply).split() == question.expected.split()


def _number(question: Question, reply: Reply) -> bool:
    return parsing.last_number(_text(reply)) == parsing.last_number(question.expected)


def _contains(question: Question, reply: Reply) -> bool:
    """In any letter case, and not within a longer word or number. Scripts without spaces have no such bounds."""
    wanted, text = (" ".join(each.casefold().split()) for each in (question.expected, _text(reply)))
    bound = "[0-9a-z\u00df-\u052f]"
    before = rf"(?<!{bound})(?<!\d[.,](?=\d))(?<!(?<!\w)-(?=\d))" * bool(re.match(bound, wanted))
    after = rf"(?!{bound})(?!(?<=\d)[.,]\d)" * bool(re.match(bound, wanted[-1:]))
    return bool(re.search(before + re.escape(wanted) + after, text))


def _label(question: Question, reply: Reply) -> bool:
    return as_label(_text(reply)) == as_label(question.expected)


def _json(question: Question, reply: Reply) -> bool:
    found, wanted = parsing.json_value(_text(reply)), parsing.json_value(question.expected)
    return found is not parsing.NOT_JSON and parsing.canonical(found) == parsing.canonical(wanted)


def _tool_call(question: Question, reply: Reply) -> bool:
    """The same calls in any order, within the tags that the model's template has: a server would miss any other."""
    wanted, (calls, frame) = question.calls, parsing.tool_calls(_text(reply))
    if not wanted:
        return bool(_text(reply)) and not parsing.attempts_call(_text(reply), question.tool_names)
    if reply.calls is not None and "tool_calls" in question.messages[-1]:  # a client gets only what the server parsed
        calls = reply.calls
    if reply.reference:
        reference = without_reasoning(reply.reference)
        spelt, wanted_frame = parsing.tool_calls(reference)
        if [call["name"] for call in spelt] != [call["name"] for call in wanted]:  # a syntax that is not parsed here
            return parsing.with_canonical_objects(_text(reply)) == parsing.with_canonical_objects(reference)
        if not parsing.is_framed_alike(frame, wanted_frame):
            return False
        wanted = spelt  # XML does not tell 5 from "5"
    return sorted(map(parsing.canonical, calls)) == sorted(map(parsing.canonical, wanted))


_SCORERS: dict[str, Scorer] = {
    "exact": _exact,
    "number": _number,
    "contains": _contains,
    "label": _label,
    "json": _json,
    "tool_call": _tool_call,
}


def _users_scorer(metric: str) -> Scorer:
    """Call FILE.py:function with those of `answer`, `expected` and `prompt` that it names, or else the first two."""
    file, _, name = metric.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"--metric {metric}: there is no {path}. Name a Python file and a function in it.")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:  # it is the user's program
        raise InputError(f"--metric {metric} does not load: {error!r:.300}. Mend the file.") from error
    if not callable(names.get(name)):
        raise InputError(f"--metric: {path} has no function {name}.{did_you_mean(name, names)}")
    parameters = inspect.signature(names[name]).parameters

    def score(question: Question, reply: Reply) -> bool:
        values = {"answer": _text(reply), "expected": question.expected, "prompt": question.prompt}
        by_name = {key: values[key] for key in parameters if key in values}
        others = [value for key, value in values.items() if key not in by_name]
        unnamed = [key for key, each in parameters.items() if key not in values and each.default is each.empty]
        try:
            result = names[name](**by_name, **dict(zip(unnamed, others, strict=False)))
            if result in (0, 1):
                return bool(result)
            problem = f"returns {result!r:.80}"
        except Exception as error:
            problem = f"raises {error!r:.200}"
        raise InputError(
            f"--metric {metric} {problem} on {question.row.where}. It gets the texts `answer` and `expected`, and must "
            "return True or False. Mend it, and the same command resumes."
        )

    return score


class Metric:
    def __init__(self, name: str, labels: Iterable[str] = ()) -> None:
        """`labels` are all that the data has, where they are known."""
        self.name, self.labels = name, list(labels)
        self._scorer = _SCORERS.get(name) or _users_scorer(name)

    def question(self, row: Row) -> Question:
        """Raises UnusableRowError for a row that this metric cannot score."""
        question = Question.of(row, about_calls=self.name == "tool_call")
        if not question.expected:
            raise UnusableRowError("its answer is only reasoning")
        if self.name == "number" and parsing.last_number(question.expected) is None:
            raise UnusableRowError("its answer has no number for --metric number")
        if self.name == "json" and parsing.json_value(question.expected) is parsing.NOT_JSON:
            raise UnusableRowError("its answer is not JSON, which --metric json needs")
        return question

    def score(self, questions: list[Question], replies: list[Reply]) -> list[bool]:
        return [self._scorer(question, reply) for question, reply in zip(questions, replies, strict=True)]


def choose_metric(rows: Iterable[Row]) -> str | None:
    """The metric that suits these rows. None where their answers are free text, or missing."""
    questions = []
    for row in rows:
        with suppress(UnusableRowError):
            questions.append(Question.of(row, about_calls=True))
    answers = [question.expected for question in questions]
    if not answers:
        return None

    def holds_for_most(test: Callable[[str], object]) -> bool:
        return sum(bool(test(answer)) for answer in answers) >= _MOST_ROWS * len(answers)

    if sum(bool(question.calls) for question in questions) >= _SOME_ROWS * len(answers):
        return "tool_call"
    if holds_for_most(lambda answer: isinstance(parsing.json_value(answer), dict | list)):
        return "json"
    is_numeric = holds_for_most(lambda answer: parsing.is_number(answer) or _FINAL_NUMBER.search(answer[-100:]))
    if are_labels(answers) and not (is_numeric and len(set(answers)) > _MOST_NUMERIC_LABELS):
        return "label"
    if is_numeric:
        return "number"
    is_short = holds_for_most(lambda answer: len(answer.split()) <= _SHORT_WORDS and len(answer) <= _SHORT_CHARACTERS)
    return "exact" if is_short else None
