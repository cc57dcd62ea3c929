"""One model's replies to all questions, with its loss and its KL. Each batch is saved, so a run resumes."""

import hashlib
import json
from contextlib import nullcontext
from dataclasses import asdict
from typing import NamedTuple

from torch import Tensor

from jobs.eval.models import Model
from shared.evaluation.local import LocalModel
from shared.evaluation.questions import Question, Reply
from shared.logs import track
from shared.run.checkpoints import load_checkpoint, save_checkpoint
from shared.run.run import Run

# The KL is taken on the first tokens of the first rows' expected answers. Two large models need not fit at once,
# because the first one's log-probabilities wait on disk.
_KL_ROWS, _KL_TOKENS = 64, 32


class Scored(NamedTuple):
    """The first tokens of an expected answer, and a model's log-probabilities [tokens, vocabulary] there."""

    ids: list[int]
    logprobs: Tensor


def _digest(question: Question) -> str:
    """Another --metric may ask other questions of a resumed run."""
    return hashlib.sha256(json.dumps(question.row.content).encode()).hexdigest()


def _load(run: Run, name: str, questions: list[Question]) -> tuple[dict[int, Reply], dict[int, Scored]]:
    replies, scored = {}, dict[int, Scored]()
    for tensors, notes in filter(None, map(load_checkpoint, sorted(run.checkpoint.glob(f"{name}-*.safetensors")))):
        for at, digest, reply, ids in notes["rows"]:
            if at < len(questions) and digest == _digest(questions[at]):
                replies[at] = Reply(**reply)
                scored |= {at: Scored(ids, tensors[str(at)])} if ids else {}
    return replies, scored


def _save(run: Run, name: str, questions: list[Question], replies: dict[int, Reply], scored: dict[int, Scored]) -> None:
    rows = [[at, _digest(questions[at]), asdict(x), at in scored and scored[at].ids] for at, x in replies.items()]
    tensors = {str(at): each.logprobs.half() for at, each in scored.items()}
    first = min(replies)
    save_checkpoint(run.checkpoint / f"{name}-{first}-{_digest(questions[first])[:8]}.safetensors", tensors, rows=rows)


def _kl(reference: Tensor, logprobs: Tensor) -> float:
    """Summed over tokens. Only padding makes the vocabularies differ in size."""
    width = min(reference.shape[1], logprobs.shape[1])
    wanted, found = (each[:, :width].float().clamp_min(-1e4).log_softmax(-1) for each in (reference, logprobs))
    return max(0.0, (wanted.exp() * (wanted - found)).sum().item())


def _score(model: LocalModel, questions: list[Question], replies: dict[int, Reply], for_kl: bool) -> dict[int, Scored]:
    """Add the loss of each expected answer to its reply, and return what the KL needs."""
    rows = {at: row for at in replies if (row := model.encode(questions[at])).answer}
    ids = {at: row.answer[:_KL_TOKENS] if for_kl and at < _KL_ROWS else [] for at, row in rows.items()}
    scores = model.runtime.score(list(rows.values()), list(map(len, ids.values()))) if rows else []
    for (at, row), (loss, _) in zip(rows.items(), scores, strict=True):
        replies[at].loss, replies[at].loss_tokens = loss, len(row.answer)
    return {at: Scored(ids[at], logprobs) for at, (_, logprobs) in zip(rows, scores, strict=True) if ids[at]}


def answer_all(model: Model, name: str, questions: list[Question], run: Run, for_kl: bool) -> list[Reply]:
    """`name` is `against` or `model`. With `for_kl`, the second is compared with what the first has saved."""
    settings, replies = run.spec.settings, _load(run, name, questions)[0]
    reference = _load(run, "against", questions)[1] if name == "model" else {}
    # Rows of a length share a batch, so that little is padding.
    left = sorted(set(range(len(questions))) - replies.keys(), key=lambda at: (len(str(questions[at].messages)), at))
    batches = [left[start : start + settings.batch_size] for start in range(0, len(left), settings.batch_size)]
    with model.loaded() if batches else nullcontext():
        for batch in track(batches, f"{model.name} answers"):
            new = dict(zip(batch, model.answer([questions[at] for at in batch], settings.max_new_tokens), strict=True))
            scored = _score(model, questions, new, for_kl) if isinstance(model, LocalModel) else {}
            for at, (ids, logprobs) in scored.items():
                if at in reference and reference[at].ids == ids:  # or the tokenizers differ
                    new[at].kl, new[at].kl_tokens = _kl(reference[at].logprobs, logprobs), len(ids)
            _save(run, name, questions, new, scored if name == "against" else {})
            replies |= new
            run.log(name, len(replies), tokens=sum(reply.tokens for reply in new.values()))
    return [replies[at] for at in range(len(questions))]
