"""Generated retrieval tasks in the manner of RULER (Hsieh et al., 2024), by length and by depth.

A row is held-out text with needles in it, and then a question on each. A question is answered if every token of its
answer is the model's first choice, which is when greedy decoding would write it.
"""

import itertools
import random
import string
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from jobs.bench.attention import hidden_states, uncached_attention, use_split_attention
from jobs.bench.data import NAMES, Data
from jobs.bench.model import ModelLoader
from jobs.bench.plan import Plan
from jobs.bench.results import add_table, checkpointed
from jobs.bench.settings import BenchSettings
from shared.logs import track
from shared.run.plots import Map
from shared.run.report import Check, Report
from shared.run.run import Run

_DEPTHS = 4
_LEAST_DENSE = 0.5  # the accuracy below which the dense model has failed a task itself
Accuracies = dict[str, dict[str, list[float]]]  # by task and length, for each depth


def _number(rng: random.Random) -> int:
    return rng.randrange(10_000, 100_000)


def _several_keys(name: str, rng: random.Random) -> tuple[list[str], str]:
    """The needles in their order, and the question with its answer. Only answers have digits."""
    sentence = f"The pass key of {name} is {_number(rng)}."
    return [sentence], sentence


def _several_values(name: str, rng: random.Random) -> tuple[list[str], str]:
    first, second = _number(rng), _number(rng)
    needles = [f"A code of {name} is {first}.", f"Another code of {name} is {second}."]
    return needles, f"A code of {name} is {first}, and the other is {second}."


def _variable_tracking(_: str, rng: random.Random) -> tuple[list[str], str]:
    value, (first, second) = _number(rng), ("".join(rng.sample(string.ascii_uppercase, 3)) for _ in range(2))
    return [f"VAR {first} = {value}", f"VAR {second} = VAR {first}"], f"The value of VAR {second} is {value}."


TASKS: dict[str, Callable[[str, random.Random], tuple[list[str], str]]] = {
    "several_keys": _several_keys,
    "several_values": _several_values,
    "variable_tracking": _variable_tracking,
}


class TaskRow(NamedTuple):
    ids: list[int]
    answers: list[tuple[int, list[int]]]  # each question's depth, and the positions of its answer's tokens


def task_row(task: str, text: list[int], tokenizer: Any, seed: str) -> TaskRow | None:
    """A row as long as `text`, with two questions for each depth. None if the task would fill half of it."""
    rng = random.Random(seed)

    def encode(sentence: str) -> list[int]:
        return list(tokenizer.encode(f"\n{sentence}\n", add_special_tokens=False))

    items = [TASKS[task](name, rng) for name in rng.sample(NAMES, 2 * _DEPTHS)]
    room = len(text) - sum(len(encode(each)) for needles, question in items for each in (*needles, question))
    if room < len(text) // 2:
        return None
    # An item's needles all lie within its depth, and after any BOS token.
    placed: list[tuple[int, str]] = []
    for number, (needles, _) in enumerate(items):
        start, end = (1 + (number % _DEPTHS + side) * (room - 1) // _DEPTHS for side in (0, 1))
        placed += zip(sorted(rng.sample(range(start, end), len(needles))), needles, strict=True)
    ids, answers = text[:room], []
    for position, needle in sorted(placed, reverse=True):
        ids[position:position] = encode(needle)
    for number, (_, question) in rng.sample(list(enumerate(items)), len(items)):
        asked = list(enumerate(encode(question), len(ids)))
        answers.append((number % _DEPTHS, [at for at, x in asked if any(map(str.isdigit, tokenizer.decode([x])))]))
        ids += [token for _, token in asked]
    return TaskRow(ids, answers)


@torch.no_grad()
def answered(model: Any, plan: Plan, row: TaskRow) -> list[bool]:
    use_split_attention(model)
    ids = torch.tensor(row.ids, device=model.device)
    hidden = hidden_states(model, ids[None], uncached_attention(plan, model.device))[0]
    positions = (torch.tensor(each, device=model.device) for _, each in row.answers)
    return [torch.equal(model.lm_head(hidden[each - 1]).argmax(-1), ids[each]) for each in positions]


def measure_tasks(
    variants: dict[str, tuple[Plan, Path | None]], settings: BenchSettings, models: ModelLoader, data: Data, run: Run
) -> dict[str, Accuracies]:
    """The accuracies of each plan with the model in its folder. A length without room for a task leaves it out."""
    rows: list[tuple[str, int, TaskRow]] = []
    lengths = settings.task_lengths or [data.length // 2, data.length]
    for task, length in itertools.product(TASKS if data.source.tokenizer and settings.task_rows else (), lengths):
        for number, text in enumerate(data.rows(data.held_out, settings.task_rows, length)):
            if row := task_row(task, text, data.source.tokenizer, f"{task} {length} {number}"):
                rows.append((task, length, row))

    def measure(name: str, plan: Plan, folder: Path | None) -> Accuracies:
        results: dict[str, dict[str, list[list[bool]]]] = {}
        for task, length, row in track(rows, f"Tasks of {name}"):
            by_depth = results.setdefault(task, {}).setdefault(str(length), [[] for _ in range(_DEPTHS)])
            for (depth, _), is_right in zip(row.answers, answered(models.load(folder), plan, row), strict=True):
                by_depth[depth].append(is_right)
        return {task: {key: list(map(fmean, x)) for key, x in cells.items()} for task, cells in results.items()}

    return {name: checkpointed(run, f"tasks-{name}", partial(measure, name, *each)) for name, each in variants.items()}


def report_tasks(report: Report, accuracies: dict[str, Accuracies]) -> None:
    """Add the table, the heat maps, and `task_accuracy`, which leaves out what the dense model fails itself."""
    dense = accuracies["dense"]
    cells = [(task, length) for task in dense for length in dense[task]]
    counted = [(task, length) for task, length in cells if fmean(dense[task][length]) >= _LEAST_DENSE]
    means = {name: [fmean(each[task][length]) for task, length in counted] for name, each in accuracies.items()}
    report.metrics |= {"tasks": accuracies, "task_accuracy": {name: fmean(x) for name, x in means.items() if x}}
    if not cells:
        return
    rows = []
    for task, length in cells:
        shares = (f"{fmean(each[task][length]):.0%}" for each in accuracies.values())
        rows.append([task, length, *shares, "yes" if (task, length) in counted else "no: dense fails it"])
    add_table(report, "Questions answered", ["task", "tokens", *accuracies, "counted"], rows)
    labels = ["\n".join([*task.split("_"), length]) for task, length in cells]
    depths = [f"{100 * depth // _DEPTHS}-{100 * (depth + 1) // _DEPTHS}%" for depth in range(_DEPTHS)]
    for name, each in accuracies.items():
        columns = [each[task][length] for task, length in cells]
        report.plots.append(Map(f"Questions that {name} answers", "", "depth", columns, 1, (labels, depths)))


def check_drop(report: Report, variants: dict[str, str], max_drop: float) -> set[str]:
    """Add the check `max_drop` for the worst of each plan's `variants`. Returns the plans that fail it."""
    accuracy = report.metrics["task_accuracy"]
    if not accuracy:
        why = "dense fails every task" if report.metrics["tasks"]["dense"] else "tasks need a tokenizer and longer rows"
        report.checks.append(Check("max_drop", "skipped", why))
        return set()
    drops = {name: accuracy["dense"] - accuracy[variant] for name, variant in variants.items()}
    worst = max(drops, key=drops.__getitem__)
    detail = f"fall of {variants[worst]}'s accuracy from dense's {accuracy['dense']:.0%}, on the tasks that it can do"
    report.checks.append(Check.at_most("max_drop", drops[worst], max_drop, detail))
    return {name for name, drop in drops.items() if drop > max_drop}
