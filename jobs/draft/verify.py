"""The report and its checks. The exported folder is loaded afresh, and decodes held-out prompts speculatively."""

import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from jobs.draft.answers import Answers
from jobs.draft.blocks import collate_blocks, draft_blocks, draw_anchors
from jobs.draft.data import Prompts
from jobs.draft.folder import drafter_folder, load_drafter
from jobs.draft.loss import rounds_needed
from jobs.draft.settings import DraftSettings
from jobs.draft.speculative import Decoded, DFlashProposer, generate, prompt_lookup, propose_by_lookup, propose_nothing
from jobs.draft.target import embedding_scale, load_target, room_for_target
from shared.data.encoder import decode
from shared.data.examples import Example, ExampleFile
from shared.data.split import VALIDATION
from shared.job import Job
from shared.logs import track
from shared.model.devices import Compute, free_memory
from shared.model.generation import Decoder, laid_out_for_decoding, stock_generate
from shared.model.loading import ModelSource, empty_model
from shared.run.plots import Plot
from shared.run.report import Check, Report, Table
from shared.run.run import Run
from shared.training.checkpoints import Progress
from shared.training.loop import finite_check

# As a share of the acceptance. In 16 bits, near ties fall differently in passes of different shapes.
_AGREEMENT = 0.05
_TIE = 1e-3  # logits this close may change order even in fp32
_BF16_TIE = 2**-5  # as a share of the largest logit: four to eight of bf16's steps


def room_after(prompt: list[int], source: ModelSource, settings: DraftSettings) -> int:
    """The most tokens that an answer to `prompt` may have."""
    return int(min(settings.eval_tokens, getattr(source.config, "max_position_embeddings", math.inf) - len(prompt)))


class Evaluator:
    """A saved drafter and its target, loaded and ready to decode."""

    def __init__(self, folder: Path, source: ModelSource, settings: DraftSettings, compute: Compute) -> None:
        self.drafter = load_drafter(folder, source.config, compute, embedding_scale(source, settings))
        self.target = load_target(source, settings, self.drafter.taps, compute)
        self.source, self._settings = source, settings

    def generate(self, method: str, prompt: list[int], temperature: float = 0, limit: int | None = None) -> Decoded:
        generator = torch.Generator(self.target.device).manual_seed(self._settings.seed)
        dflash = DFlashProposer(self.drafter, self.target, temperature, generator)
        propose: Any = {"drafter": dflash, "lookup": propose_by_lookup, "plain": propose_nothing}[method]
        room = min(room_after(prompt, self.source, self._settings), limit or self._settings.eval_tokens)
        block_size, stop_ids = self.drafter.block_size, self.source.stop_ids
        return generate(self.target, propose, prompt, block_size, room, stop_ids, temperature, generator)

    def tokens_per_second(self, prompts: list[list[int]]) -> dict[str, float]:
        """Time each method, the prompt's pass included. All use the same loop and cache, and take turns."""
        tokens = Counter[str]()
        seconds = dict.fromkeys(("plain", "lookup", "drafter"), 0.0)
        self.generate("plain", prompts[0], limit=4)  # warms up
        for prompt in track(prompts, "Timing"):
            for method in seconds:
                start = time.perf_counter()
                tokens[method] += len(self.generate(method, prompt).answer)
                seconds[method] += time.perf_counter() - start
        return {method: tokens[method] / seconds[method] for method in seconds}

    @torch.no_grad()
    def forced_acceptance(self, examples: Iterable[Example]) -> float:
        """The acceptance length as training measures it: teacher-forced, with all blocks of an answer in one pass."""
        embedding = self.target.model.get_input_embeddings().weight.to(self.target.device)
        head = self.target.model.get_output_embeddings().weight.to(self.target.device)
        tokens = rounds = 0
        for example in examples:
            row = draw_anchors(example, self.drafter.block_size)
            if row.anchors:
                blocks = collate_blocks([row], self.target.states, self.target.device)
                rounds += rounds_needed(
                    self.drafter, blocks, draft_blocks(self.drafter, blocks, blocks.states, embedding), head
                )
                tokens += len(row.anchors)
        return tokens / rounds if rounds else math.nan


def new_report(prompts: Prompts, answers: Answers | None) -> Report:
    """A report with the counts of the prepare and regenerate stages."""
    report = Report({f"{part}_prompts": size for part, size in prompts.sizes.items()})
    if answers:
        report.metrics |= {**answers.counts, "rows_failed": prompts.to_answer - answers.counts["rows_regenerated"]}
    return report


def add_figures(report: Report) -> None:
    lookup = "prompt lookup"
    beside = {lookup: "lookup_acceptance_length", "--init-drafter": "acceptance_length_initial"}
    report.add_figure("acceptance length", "acceptance_length", "tokens a round", beside)
    report.add_figure("acceptance length in the engine", "engine_acceptance_length", "tokens a round")
    report.add_figure("speed in the engine", "engine_speedup", "x", {lookup: "engine_lookup_speedup"})
    report.add_figure("speed in transformers", "speedup", "x", {lookup: "lookup_speedup"})
    report.add_figure("acceptance length when sampling", "acceptance_length_sampled", "tokens a round")
    report.add_figure(
        "regenerated data", "rows_regenerated", "rows", {"cut off": "rows_cut_off", "failed": "rows_failed"}
    )
    report.add_figure("training speed", "anchors_per_second", "anchors/s")


def verify_training(report: Report, job: Job[DraftSettings], run: Run, progress: Progress) -> None:
    """Add training's figures and plots, and the checks `finite` and `export`."""
    report.metrics |= {"steps": progress.step, "best_step": progress.best_step}
    report.metrics["anchors_per_second"] = progress.trained_tokens / progress.seconds
    report.checks.append(finite_check(progress))
    report.plots.append(Plot("Loss", "step", "weighted nats", {"training": run.curve("train", "loss")}))
    curve = [(step, 1 / rounds_per_token) for step, rounds_per_token in run.curve("eval", "loss")]
    report.plots.append(Plot("Acceptance in training", "step", "tokens a round", {"validation": curve}))
    if progress.best_loss is None:
        return
    trained = 1 / progress.best_loss
    report.metrics["acceptance_length_training"] = trained
    if job.settings.loads_target:
        evaluator = Evaluator(drafter_folder(run), job.source, job.settings, job.compute)
        reloaded = evaluator.forced_acceptance(track(ExampleFile(run.cache / VALIDATION), "The saved drafter"))
        detail = "change in training's acceptance on loading afresh, as a share"
        report.checks.append(Check.at_most("export", abs(reloaded / trained - 1), _AGREEMENT, detail))
    else:
        scale = embedding_scale(job.source, job.settings)
        load_drafter(drafter_folder(run), job.source.config, job.compute, scale)  # refuses a folder that does not load
        report.checks.append(Check("export", "skipped", "the target is not loaded here"))


def evaluate(
    report: Report, folder: Path, start: Path | None, prompts: list[list[int]], job: Job[DraftSettings]
) -> None:
    """Decode `prompts` with the drafter in `folder`. Add its figures, and the checks `acceptance` and `agreement`.

    `start` is the drafter that it was trained from.
    """
    settings, tokenizer = job.settings, job.source.tokenizer
    evaluator = Evaluator(folder, job.source, settings, job.compute)
    block_size = evaluator.drafter.block_size
    timed = prompts[: settings.timed_prompts]
    with laid_out_for_decoding(evaluator.target.model, evaluator.drafter):
        greedy = [evaluator.generate("drafter", prompt) for prompt in track(prompts, "Greedy decoding")]
        sampled = [evaluator.generate("drafter", each, settings.eval_temperature) for each in track(timed, "Sampling")]
        speeds = evaluator.tokens_per_second(timed)
    answered = [(prompt, output.answer) for prompt, output in zip(prompts, greedy, strict=True)]
    rounds = {
        "drafter": [tokens for output in greedy for tokens in output.rounds],
        "drafter, sampled": [tokens for output in sampled for tokens in output.rounds],
        "prompt lookup": [tokens for pair in answered for tokens in _lookup_rounds(*pair, block_size)],
    }
    acceptance = _mean(rounds["drafter"])
    forced = evaluator.forced_acceptance(Example.of(*pair) for pair in answered)
    report.metrics |= {
        "acceptance_length": acceptance,
        "acceptance_length_sampled": _mean(rounds["drafter, sampled"]),
        "acceptance_length_forced": forced,
        "acceptance_by_position": _by_position(rounds["drafter"], block_size),
        "lookup_acceptance_length": _mean(rounds["prompt lookup"]),
        "speedup": speeds["drafter"] / speeds["plain"],
        "lookup_speedup": speeds["lookup"] / speeds["plain"],
        **{f"{method}_tokens_per_second": speed for method, speed in speeds.items()},
    }
    detail = "tokens a round in greedy decoding of held-out prompts"
    report.checks.append(Check.at_least("acceptance", acceptance, settings.min_acceptance, detail))
    detail = "training's measure against real decoding, as a share"
    report.checks.append(Check.at_most("agreement", abs(forced / acceptance - 1), _AGREEMENT, detail))
    if start:
        del evaluator
        free_memory()
        initial = Evaluator(start, job.source, settings, job.compute)
        report.metrics["acceptance_length_initial"] = initial.forced_acceptance(Example.of(*pair) for pair in answered)
    series: Any = {name: list(enumerate(_by_position(each, block_size), 1)) for name, each in rounds.items()}
    report.plots.append(Plot("Acceptance by position", "position in the block", "share of rounds", series))
    rows = [[decode(tokenizer, ids), _show_rounds(tokenizer, out)] for ids, out in zip(timed, greedy, strict=False)]
    report.tables.append(Table("Greedy answers, with │ between the rounds", ["prompt", "answer"], rows))


def _mean(rounds: list[int]) -> float:
    return sum(rounds) / len(rounds) if rounds else math.nan


def _by_position(rounds: list[int], block_size: int) -> list[float]:
    """For each drafted position, the share of the rounds in which its token was accepted."""
    return [sum(tokens > position for tokens in rounds) / max(1, len(rounds)) for position in range(1, block_size)]


def _lookup_rounds(prompt: list[int], answer: list[int], block_size: int) -> list[int]:
    """The rounds of prompt lookup. A greedy answer does not depend on the proposer, so the target need not run."""
    rounds, done = [], 1
    while done < len(answer):
        draft = prompt_lookup(prompt + answer[:done], block_size - 1)
        accepted = len(os.path.commonprefix([draft, answer[done:]]))
        rounds.append(min(accepted + 1, len(answer) - done))
        done += rounds[-1]
    return rounds


def _show_rounds(tokenizer: Any, output: Decoded) -> str:
    ends = itertools.accumulate([0, 1, *output.rounds])
    return "│".join(decode(tokenizer, output.answer[start:end]) for start, end in itertools.pairwise(ends))


def check_lossless(folder: Path, prompts: list[list[int]], job: Job[DraftSettings]) -> Check:
    """Compare greedy answers with those of transformers' own `generate`, in fp32 if the target fits."""
    settings, source, compute = job.settings, job.source, job.compute
    fp32_bytes = 4 * empty_model(source.config, settings.trust_remote_code).num_parameters()
    if fp32_bytes <= 0.9 * room_for_target(compute, settings):
        compute = compute.exact()
    precision = "fp32" if compute.dtype == torch.float32 else "bf16"
    evaluator = Evaluator(folder, source, settings, compute)
    answers = [evaluator.generate("drafter", prompt).answer for prompt in track(prompts, f"Decoding in {precision}")]
    model = evaluator.target.stock()
    differing = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        [plain] = stock_generate(model, [prompt], source.stop_ids, room_after(prompt, source, settings))
        if plain[: len(answer)] != answer[: len(plain)]:
            differing += not _is_greedy_but_for_ties(evaluator.target, prompt, answer, compute.dtype)
        else:
            differing += len(plain) != len(answer)
    return Check.at_most("lossless", differing, 0, f"greedy answers that differ from plain decoding in {precision}")


def _is_greedy_but_for_ties(target: Decoder, prompt: list[int], answer: list[int], dtype: torch.dtype) -> bool:
    logits, _ = target.run(torch.tensor([prompt + answer[:-1]], device=target.device), keep=len(answer))
    logits = logits[0].float()
    chosen = logits.gather(1, torch.tensor(answer, device=target.device)[:, None])[:, 0]
    tie = _TIE if dtype == torch.float32 else _BF16_TIE * logits.abs().amax(1)
    return bool((logits.amax(1) - chosen <= tie).all())
