"""The evaluate stage: decoding held-out prompts in transformers, where the target fits, and in an engine."""

import itertools
from pathlib import Path
from typing import Any

from jobs.draft.data import Prompts
from jobs.draft.engines import EngineError
from jobs.draft.served import Engine, Measured, add_speed, measure
from jobs.draft.settings import DraftSettings
from jobs.draft.verify import (
    check_lossless,
    evaluate,
    room_after,
)
from jobs.draft.verify_served import verify_served
from shared.data.split import HELD_OUT, VALIDATION
from shared.job import Job
from shared.model.devices import free_memory
from shared.model.families import family_of
from shared.run.report import Check, Report
from shared.run.run import Run


def evaluate_stage(
    report: Report,
    drafter: Path,
    start: Path | None,
    config: Any,
    engine: Engine,
    prompts: Prompts,
    job: Job[DraftSettings],
    run: Run,
) -> Measured | str:
    """Decode in transformers and in the engine. Returns what the engine did, or why it did nothing."""
    settings, held_out = job.settings, [prompt.ids for prompt in prompts.of(HELD_OUT)]
    if settings.loads_target:
        evaluate(report, drafter, start, held_out, job)
        free_memory()
        report.checks.append(check_lossless(drafter, held_out[: settings.timed_prompts], job))
        free_memory()
    # A run that only evaluates has no validation prompts, and chooses on the last held-out ones.
    trials = [each.ids for each in itertools.islice(prompts.of(VALIDATION), settings.timed_prompts)]
    trials = trials or held_out[-settings.timed_prompts :]
    served = held_out[: settings.served_prompts if settings.loads_target else None]
    asks = [[(ids, room_after(ids, job.source, settings)) for ids in part] for part in (trials, served)]
    must_run = settings.needs_engine
    try:
        measured = measure(engine, drafter, config.block_size, asks[0], asks[1], job, run)
    except EngineError as error:
        measured = f"llama.cpp does not run it: {error}"
        must_run |= "llama.cpp" in family_of(job.source.config).drafter_in
    if isinstance(measured, str):
        report.checks.append(Check("served", "failed" if must_run else "skipped", measured))
    else:
        verify_served(report, measured, drafter, served, job, run)
    if not settings.loads_target:
        acceptance = report.metrics["acceptance_length"] = report.metrics.get("engine_acceptance_length", 0.0)
        detail = "tokens a round in the engine's greedy decoding of held-out prompts"
        report.checks.append(Check.at_least("acceptance", acceptance, settings.min_acceptance, detail))
        report.checks.append(Check("lossless", "skipped", "the target is not loaded here"))
    add_speed(report, measured, settings)
    return measured
