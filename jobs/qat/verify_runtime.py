"""llama.cpp as the file's consumer: whether it computes, from the file alone, what this job does from the config."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

from jobs.qat import runtime
from jobs.qat.gguf.container import Gguf
from jobs.qat.models import Student, Teacher
from jobs.qat.network import Linear, Network
from jobs.qat.runtime import Interpreter, LlamaCppError
from jobs.qat.stock import Stock
from jobs.qat.training.objective import token_kl
from shared.data.examples import Example
from shared.engines.gguf.vocabulary import TEMPLATE
from shared.errors import InputError
from shared.model.loading import ModelSource
from shared.model.losses import logit_chunks
from shared.run.report import Check, Report, Table

_SHORT_TOKENS, _FIRST_TOKENS = 512, 64
_LONG_ROW, _LONG_TOKENS = 2048, 128
_CHAT = [{"role": "user", "content": "What is the capital of France?"}]
# llama.cpp rounds activations to 8 bits, which moves a damaged model more than a sound one. A wrong layout or
# an ignored rotation gives a gap far beyond this.
_GAP_FLOOR, _GAP_PER_KL, _GAP_PER_ROUNDING = 0.02, 0.1, 2


def check_loads(python: Interpreter, file: Gguf, scratch: Path) -> Check:
    """Check that llama.cpp gives finite logits, for a file that has no teacher to be compared with."""
    if isinstance(python, str):
        return Check("llama_cpp", "skipped", python)
    try:
        logits, _ = runtime.run_in_llama_cpp(python, file, {"rows": [[0, 1]]}, scratch)
    except LlamaCppError as error:
        return Check("llama_cpp", "failed", str(error))
    return Check.at_most("llama_cpp", int((~logits.isfinite()).sum()), 0, "logits from llama.cpp that are not finite")


def _token_kls(network: Network, states: Tensor, logits: Tensor) -> Tensor:
    """KL(network || logits) for each token, from its last layer's `states`."""
    parts = logit_chunks(len(states), network.head)
    return torch.cat([token_kl(logits[part].to(states.device), network.logits(states[part])) for part in parts])


def _rounding_kl(student: Student, rows: list[list[int]], kept: int, states: Tensor) -> float:
    """How far the student moves when each matrix's inputs are rounded to 8 bits, in blocks of its type's size."""
    groups: dict[str, int] = {}

    def rounding(parameter: str, _: int, x: Tensor, linear: Linear) -> Tensor:
        blocks = x.unflatten(-1, (-1, groups[parameter]))
        steps = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        return linear(((blocks / steps).round() * steps).flatten(-2))

    hidden = [student.embed(torch.tensor([ids])) for ids in rows]
    for layer in range(student.depth):
        slots, weights = student.layer_slots(layer, "matrix"), student.block(layer)
        groups |= {slot.parameter: student.tensors[slot.name].type.group for slot in slots}
        hidden = [student.run_block(layer, weights, each, rounding) for each in hidden]
    return _token_kls(student, states, student.logits(torch.cat([each[0, -kept:] for each in hidden]))).mean().item()


def _gap(student: Student, rows: list[list[int]], logits: Tensor, kl: float) -> tuple[float, float]:
    """The KL from the student to llama.cpp's `logits`, which are those of the rows' last tokens, and its limit."""
    states = torch.cat([student.final_states(torch.tensor(ids)) for ids in rows])[-len(logits) :]
    gap, limit = _token_kls(student, states, logits).mean().item(), _GAP_FLOOR + _GAP_PER_KL * min(kl, 1.0)
    if gap > limit and any(packed.type.group == 256 for packed in student.tensors.values()):
        limit += _GAP_PER_ROUNDING * _rounding_kl(student, rows, len(logits), states)
    return gap, limit


@torch.no_grad()
def require_runs(stock: Stock, source: ModelSource, ids: list[int]) -> None:
    """Refuse, before any training, a model whose unquantised file llama.cpp does not run as transformers does."""
    teacher, ids = stock.teacher.exact(), ids[:_FIRST_TOKENS]
    try:
        logits, _ = runtime.run_in_llama_cpp(stock.python, stock.base, {"rows": [ids]}, stock.cache)
        gap = _token_kls(teacher, teacher.final_states(torch.tensor(ids)), logits).mean().item()
        problem = "" if gap <= _GAP_FLOOR else f"llama.cpp computes something else, at a KL of {gap:.2g}"
    except LlamaCppError as error:
        problem = str(error)
    if problem:
        raise InputError(
            f"A GGUF file cannot express --model {source.name}, even unquantised: {problem}. Compare its config with "
            "that of the model that it was made from."
        )


@torch.no_grad()
def check_runtime(
    report: Report, python: Interpreter, student: Student, teacher: Teacher, examples: list[Example], scratch: Path
) -> None:
    """Compare llama.cpp's logits with this job's, and add its KL and a chat. Reads `kl_after`."""
    if isinstance(python, str):
        report.checks.append(Check("llama_cpp", "skipped", python))
        return
    rows, is_scored = [], list[bool]()
    for example in examples:
        if len(is_scored) < _SHORT_TOKENS:
            rows.append(example.ids[:-1][: _SHORT_TOKENS - len(is_scored)])
            is_scored += example.is_answer[1:][: len(rows[-1])]
    length = min(_LONG_ROW, student.config.max_position_embeddings)
    long_row = list(itertools.islice(itertools.cycle([each for example in examples for each in example.ids]), length))
    kept = [*map(len, rows), min(_LONG_TOKENS, length)]
    request = {"rows": [*rows, long_row], "kept": kept, "new_tokens": 64}
    request["chat"] = _CHAT * (TEMPLATE in student.file.metadata)
    try:
        logits, reply = runtime.run_in_llama_cpp(python, student.file, request, scratch)
    except LlamaCppError as error:
        report.checks.append(Check("llama_cpp", "failed", str(error)))
        return

    (short, long), kl = logits.split([len(is_scored), kept[-1]]), report.metrics["kl_after"]
    detail = f"KL from our evaluation of the file to llama.cpp's, over {len(short)} tokens"
    report.checks.append(Check.at_most("llama_cpp", *_gap(student, rows, short, kl), detail))
    detail = f"the same near position {length:,}"
    report.checks.append(Check.at_most("llama_cpp_long", *_gap(student, [long_row], long, kl), detail))
    student.release_head()
    if any(is_scored):
        states = torch.cat([teacher.final_states(torch.tensor(ids)) for ids in rows])
        kls = _token_kls(teacher, states, short)
        report.metrics["kl_llama_cpp"] = kls[torch.tensor(is_scored).bool()].mean().item()
        teacher.release_head()
    if reply.get("answer") is not None:
        chat = [[_CHAT[0]["content"], reply["answer"]]]
        report.tables.append(Table("A chat in llama.cpp", ["question", "answer"], chat))
