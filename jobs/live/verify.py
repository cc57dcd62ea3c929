"""Check that the server computes what the trainer does, learns, and keeps its guard loss; and fill the report."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from jobs.live.engines import Engine
from jobs.live.gradients import SharedModel
from jobs.live.model import plain_name
from jobs.live.patch import Patch
from jobs.live.snapshots import WEIGHTS, open_part
from shared.data.encoder import decode
from shared.data.examples import Example, ExampleFile
from shared.errors import InputError
from shared.model.loading import ModelSource, load_model
from shared.run.plots import Plot
from shared.run.report import Check, Report, Table
from shared.run.run import Run

SERVER_CHECKS = ("scoring", "decoding", "prefix_cache", "guard")
_DECODED_TOKENS = 8
_COMPARED_TOKENS = 64  # over fewer, rounding alone can make a mean gap look large
_SCORED_EXAMPLES = 16  # of each file, for `learnt`
# Caches hold whole blocks, whose size differs from engine to engine and is largest for hybrid models.
_PROBE_LENGTHS = (24, 160, 1200)


def mean_loss(scorer: Engine | SharedModel, examples: Iterable[Example]) -> float:
    """The server's or the trainer's loss, in nats per answer token."""
    return -fmean(logprob for example in examples for logprob in scorer.logprobs(example))


def _mean_gap(server_logprobs: list[float], trainer_logprobs: list[float]) -> float:
    return fmean(abs(server - trainer) for server, trainer in zip(server_logprobs, trainer_logprobs, strict=True))


@dataclass
class ServerChecks:
    engine: Engine
    model: SharedModel
    guard: list[Example]
    max_gap: float
    max_regression: float
    _probe: list[int] = field(default_factory=list)

    def plant_probe(self) -> None:
        """Put a random prompt in the prefix cache. No client sends it, so a hit after an update shows a stale cache."""
        vocab_size = min(self.model.module.config.vocab_size, 30_000)
        for length in _PROBE_LENGTHS:
            probe = random.SystemRandom().choices(range(vocab_size // 8, vocab_size), k=length)
            if self.engine.room_after(probe) > 0:
                self.engine.generate(probe, 1)
                if self.engine.generate(probe, 1).cached_tokens:
                    self._probe = probe
                    return

    def agreement(self, examples: list[Example], known: Mapping[int, list[float]] = {}) -> list[Check]:
        """Compare server and trainer on the first examples. `known` has the server's log-probabilities, by id()."""
        server_logprobs: list[float] = []
        trainer_logprobs: list[float] = []
        for example in examples:
            if len(trainer_logprobs) < _COMPARED_TOKENS:
                server_logprobs += known.get(id(example)) or self.engine.logprobs(example)
                trainer_logprobs += self.model.logprobs(example)
        scoring_gap = _mean_gap(server_logprobs, trainer_logprobs)
        prompt = examples[0].generation_prompt
        reply = self.engine.generate(prompt, _DECODED_TOKENS)
        decoding_gap = _mean_gap(reply.logprobs, self.model.logprobs(Example.of(prompt, reply.ids)))
        return [
            Check.at_most("scoring", scoring_gap, self.max_gap, "mean gap to the trainer's log-probabilities"),
            Check.at_most(
                "decoding", decoding_gap, 2 * self.max_gap, "the same, on a few tokens that the server decoded"
            ),
        ]

    def before_update(self, patch: Patch, guard_loss_before: float) -> Check:
        """Score the guard set on the new weights, while only the trainer has them."""
        with patch.previewed():
            rise = mean_loss(self.model, self.guard) - guard_loss_before
        detail = "rise of the guard loss since the start, before the update was served"
        return Check.at_most("guard", rise, self.max_regression, detail)

    def after_update(self, trained_on: Example, guard_loss_before: float) -> list[Check]:
        """Make all of SERVER_CHECKS on the weights that are served now."""
        cache = Check("prefix_cache", "skipped", "the server reports no reuse of prefixes")
        if self._probe:
            hits = self.engine.generate(self._probe, 1).cached_tokens  # this also plants it for the next update
            cache = Check.at_most("prefix_cache", hits, 0, "cached tokens from before the update that were used again")
        logprobs = {id(example): self.engine.logprobs(example) for example in self.guard}
        rise = -fmean(logprob for each in logprobs.values() for logprob in each) - guard_loss_before
        guard = Check.at_most("guard", rise, self.max_regression, "rise of the guard loss since the start")
        return [*self.agreement([trained_on, *self.guard], logprobs), cache, guard]


def observe(engine: Engine, examples: ExampleFile, samples: int, sample_tokens: int) -> dict[str, Any]:
    """The server's loss on a file's first examples, which are in shuffled order, and its replies to `samples`."""
    first = list(islice(examples, max(_SCORED_EXAMPLES, samples)))
    prompts = [example.generation_prompt for example in first[:samples]]
    replies = [engine.generate(prompt, sample_tokens).ids for prompt in prompts]
    return {"loss": mean_loss(engine, first[:_SCORED_EXAMPLES]), "prompts": prompts, "replies": replies}


def holds_answer(reply: str, answer: str) -> bool:
    """Whether the answer's words stand together in the reply, whatever their case and punctuation."""
    reply, answer = (" ".join(re.findall(r"[a-z0-9]+|\w", text.casefold())) for text in (reply, answer))
    return bool(answer) and f" {answer} " in f" {reply} "


def recall(engine: Engine, questions: list[Example], source: ModelSource, sample_tokens: int) -> float | None:
    """The share of the questions whose answer is in the server's greedy reply."""

    def text(ids: list[int]) -> str:
        return decode(source.tokenizer, list(takewhile(lambda token: token not in source.stop_ids, ids)))

    replies = ((engine.generate(each.prompt, sample_tokens).ids, each.first_answer) for each in questions)
    return fmean(holds_answer(text(reply), text(answer)) for reply, answer in replies) if questions else None


def add_observations(report: Report, observed: Iterable[dict[str, Any]], tokenizer: Any) -> None:
    """Report each file's results of `observe` from before and after training, and the mean losses over the files."""
    files = [(each["name"], each["before"], each["after"]) for each in observed if "after" in each]
    if not files:
        return
    report.metrics["server_loss_before"] = fmean(before["loss"] for _, before, _ in files)
    report.metrics["server_loss_after"] = fmean(after["loss"] for _, _, after in files)
    losses, replies = [], []
    for name, before, after in files:
        losses.append([name, before["loss"], after["loss"]])
        for row in zip(before["prompts"], before["replies"], after["replies"], strict=True):
            replies.append([decode(tokenizer, ids) for ids in row])
    report.tables.append(Table("The server's loss on what it learnt", ["data", "before", "after"], losses))
    report.tables.append(Table("The server's greedy replies", ["prompt", "before", "after"], replies))


def check_learnt(metrics: dict[str, Any]) -> Check:
    limit = math.nextafter(metrics["server_loss_before"], 0)
    detail = "the server's loss on the examples, which must fall"
    return Check.at_most("learnt", metrics["server_loss_after"], limit, detail)


def check_saved(parameters: Mapping[str, Tensor], folder: Path, trust_remote_code: bool) -> Check:
    """Load the saved folder with stock transformers, and compare each tensor with the served one."""
    try:
        loaded = {plain_name(name): each for name, each in load_model(folder, trust_remote_code).named_parameters()}
    except InputError as error:
        return Check("saved_model", "failed", str(error))
    # transformers loads the few fp32 tensors of a bf16 model in bf16.
    pairs = ((loaded[plain_name(name)], served) for name, served in parameters.items())
    differing = sum(not torch.equal(saved, served.detach().to("cpu", saved.dtype)) for saved, served in pairs)
    return Check.at_most("saved_model", differing, 0, "tensors of the reloaded folder that differ from the served ones")


def add_updates(report: Report, run: Run, updates: int, start: dict[str, Any]) -> None:
    """Report the logged updates. `start` has the figures from before the first."""
    history = run.history("update")[:updates]
    report.metrics |= {
        "updates": updates,
        "guard_loss_before": start["guard_loss"],
        "guard_loss_after": (history[-1] if history else start)["guard_loss"],
        "logprob_gap": max(each["logprob_gap"] for each in history or [start]),
    }
    if history:
        for name in ("pause_seconds", "gradient_to_served_seconds"):
            report.metrics[name] = median(each[name] for each in history)
    guard_curve = [(0, start["guard_loss"]), *run.curve("update", "guard_loss")]
    report.plots += [
        Plot("Loss", "update", "nats per token", {"training": run.curve("update", "loss"), "guard": guard_curve}),
        Plot("Pause", "update", "seconds", {"requests held": run.curve("update", "pause_seconds")}),
    ]


def add_changed_weights(report: Report, tensors: Mapping[str, Tensor], snapshot: Path) -> None:
    """Report the share of the weights that differ from the snapshot's, in all and by layer."""
    before = open_part(snapshot, WEIGHTS, tensors)
    changed, sizes = Counter[str](), Counter[str]()
    for name, tensor in tensors.items():
        match = re.search(r"(?<!mtp\.)layers\.(\d+)\.", name)
        layer = match[1] if match else "other"
        changed[layer] += int((tensor != before[name].to(tensor.device)).count_nonzero())
        sizes[layer] += tensor.numel()
    shares = {layer: changed[layer] / size for layer, size in sizes.items()}
    report.metrics |= {"changed_share": changed.total() / sizes.total(), "changed_share_by_layer": shares}
    points = [(float(layer), share) for layer, share in shares.items() if layer != "other"]
    report.plots.append(Plot("Weights that differ from the start", "layer", "share", {"changed": points}))


def add_figures(report: Report) -> None:
    report.add_figure(
        "server's loss on the examples", "server_loss_after", "nats a token", {"before": "server_loss_before"}
    )
    report.add_figure("recall on reworded questions", "recall_after", "%", {"before": "recall_before"})
    report.add_figure("loss on the guard set", "guard_loss_after", "nats a token", {"before": "guard_loss_before"})
    report.add_figure("gap between server and trainer", "logprob_gap", "nats a token")
    report.add_figure("training", "updates", "updates")
    report.add_figure("requests are held for", "pause_seconds", "s an update")
    report.add_figure("weights changed", "changed_share", "%")
    report.add_figure("optimiser state", "optimizer_bytes", "bytes")
