"""The checks that an engine runs the drafter as it was trained. Both are given the engine's own answers."""

from contextlib import ExitStack
from pathlib import Path

import torch

from jobs.draft.answers import Turn
from jobs.draft.blocks import collate_blocks, draft_blocks, draw_anchors
from jobs.draft.dflash import Drafter
from jobs.draft.engines import TITLES, Served
from jobs.draft.folder import load_drafter
from jobs.draft.loss import rounds_needed
from jobs.draft.served import Measured
from jobs.draft.server_check import shortfalls
from jobs.draft.settings import DraftSettings
from jobs.draft.target import States, embedding_and_head, embedding_scale, load_target, states_on_sglang
from shared.data.examples import Example
from shared.job import Job
from shared.logs import track
from shared.run.report import Check, Report
from shared.run.run import Run

# Near ties fall either way. By the coarser side: the share of the rounds that may differ beside one, the mean gap
# between the drafter's logits, and the nats a token by which answers may fall short of the target's choice.
_LIMITS = {"fp32": (0.0, 2e-4, 0.01), "16 bits": (0.03, 0.05, 0.1), "quantised": (0.1, None, 0.5)}


def _replay(
    drafter: Drafter, states: States, tables: list[torch.Tensor], prompt: list[int], served: Served
) -> tuple[int, float]:
    """The rounds that this answer takes here, and the summed gaps to the logits of the engine's draft tokens."""
    (embedding, head), row = tables, draw_anchors(Example.of(prompt, served.answer), drafter.block_size)
    if not row.anchors:
        return 0, 0
    blocks = collate_blocks([row], states, head.device)
    hidden = draft_blocks(drafter, blocks, blocks.states.to(head.dtype), embedding)
    gap = 0.0
    for anchor, draft, engine_logits in served.drafts:
        tokens, slots = torch.tensor([row.ids[anchor], *draft], device=head.device), hidden[anchor - len(prompt)]
        logits = drafter.scaled((slots.float() * head[tokens[1:]]).sum(1))
        if drafter.candidate_selector:
            logits += drafter.candidate_selector(slots, tokens[:-1], tokens[1:, None])[:, 0]
        gap += (logits.cpu() - torch.tensor(engine_logits)).abs().sum().item()
    return rounds_needed(drafter, blocks, hidden, head), gap


@torch.no_grad()
def verify_served(
    report: Report, measured: Measured, folder: Path, prompts: list[list[int]], job: Job[DraftSettings], run: Run
) -> None:
    """Add `engine_acceptance_length` and the checks `served`, `served_drafts` and `served_answers`."""
    settings, compute, title = job.settings, job.compute, TITLES[measured.engine]
    pairs = list(zip(prompts, measured.whole_block, strict=True))
    activations = (getattr(job.source.config, name, "") for name in ("hidden_act", "hidden_activation"))
    rounds_gelu = measured.engine == "llama.cpp" and any("gelu" in str(each) for each in activations)  # to fp16
    is_exact = measured.dtype == compute.dtype == torch.float32 and not rounds_gelu
    precision = "fp32" if is_exact else "16 bits" if measured.dtype else "quantised"
    of_rounds, most_gap, most_nats = _LIMITS[precision]
    drafter = load_drafter(folder, job.source.config, compute, embedding_scale(job.source, settings))
    with ExitStack() as stack:
        target = load_target(job.source, settings, drafter.taps, compute) if settings.loads_target else None
        states = target.states if target else states_on_sglang(stack, job, run, drafter.config)
        tables = [
            x.to(compute.device, compute.dtype) for x in embedding_and_head(job.source, settings.trust_remote_code)
        ]
        replayed = [_replay(drafter, states, tables, *pair) for pair in track(pairs, "Comparing the engine's rounds")]
    own_rounds, gap = map(sum, zip(*replayed, strict=True))
    rounds, tokens = sum(each.rounds for _, each in pairs), sum(len(each.answer) - 1 for _, each in pairs)
    report.metrics |= {"engine": measured.engine, "engine_rounds": rounds, "own_rounds": own_rounds}
    report.metrics["engine_acceptance_length"] = tokens / rounds if rounds else torch.nan
    detail = f"rounds by which {title}'s {rounds} differ from the {own_rounds} here, in {precision}"
    report.checks.append(Check.at_most("served", abs(rounds - own_rounds), 1 + int(of_rounds * own_rounds), detail))
    drafted = sum(len(draft) for _, each in pairs for _, draft, _ in each.drafts)
    if most_gap is None:
        report.checks.append(Check("served_drafts", "skipped", "--target-gguf has other states than --model"))
    elif drafted:
        detail = f"mean gap between {title}'s logits of its {drafted} draft tokens and those here"
        report.checks.append(Check.at_most("served_drafts", gap / drafted, most_gap, detail))
    if target:
        gaps = torch.cat([shortfalls(target, Turn(prompt, each.answer, "")) for prompt, each in pairs])
        detail = f"nats a token by which {title}'s answers fall short of the target's own choice"
        report.checks.append(Check.at_most("served_answers", gaps.mean().item(), most_nats, detail))
