"""Prepare prompts, regenerate their answers, train a drafter on those, and decode held-out prompts with it."""

import tempfile
from pathlib import Path
from typing import Any

from jobs.draft import estimate
from jobs.draft.answers import Answers
from jobs.draft.conversation import Rules
from jobs.draft.evaluate import Pair, check_export, check_lossless, measure
from jobs.draft.folder import load_drafter, new_config
from jobs.draft.prompts import HELD_OUT, TRAIN, VALIDATION, Prompts, find_sources, prepare, prepared_earlier
from jobs.draft.serving import engine_warnings, serving_notes
from jobs.draft.settings import ANSWERS, DRAFTER, PROMPTS, DraftSettings
from jobs.draft.stages import Stages
from shared import console
from shared.data.encoder import Encoder
from shared.data.example_file import ExampleFile
from shared.device import Compute, choose_compute
from shared.engines.client import api_key
from shared.engines.install import require_python
from shared.errors import InputError
from shared.files import human_bytes, remove, sha256
from shared.memory import free_memory
from shared.models import ModelSource, find_folder, model_for
from shared.networks import empty_model
from shared.plots import Plot
from shared.report import Check, Report
from shared.run import Run, finish_dry_run, open_run
from shared.training.loop import finite_check
from shared.training.processes import check_gpus, on_each_rank

_HEADLINE = (
    "acceptance_length",
    "acceptance_length_sampled",
    "speedup",
    "lookup_acceptance_length",
    "lookup_speedup",
    "rows_regenerated",
    "rows_cut_off",
    "rows_failed",
    "anchors_per_second",
)


def run(settings: DraftSettings) -> int:
    compute = choose_compute(settings.device, settings.dtype)
    check_gpus(settings, compute)
    if engine := settings.engine_to_start():
        require_python(engine, compute.device.type == "cuda")
    api_key(settings)
    with model_for(settings, num_hidden_layers=4) as source, tempfile.TemporaryDirectory() as scratch:
        return _draft(settings, source, compute, Path(scratch))


def _draft(settings: DraftSettings, source: ModelSource, compute: Compute, scratch: Path) -> int:
    # Whatever can be refused is refused before the run folder is touched.
    given = find_folder(settings.drafter, "--drafter", ["config.json", "*.safetensors"]) if settings.drafter else None
    config = load_drafter(given, source.config, compute).config if given else new_config(settings, source)
    if settings.loads_target:
        empty_model(source.config, settings.trust_remote_code)
    context = getattr(source.config, "max_position_embeddings", None) or 2**20
    encoder, limit = Encoder(source.tokenizer, source.config.vocab_size), min(settings.max_length, context)
    sources = find_sources(settings)
    prompts = prepared_earlier(settings) or prepare(settings, sources, encoder, limit, scratch / PROMPTS)
    inputs = {name: mark for each in sources.values() for name, mark in each.fingerprint().items()}
    inputs |= {str(given): sha256(given)} if given else {}
    _check_stages(settings, prompts)
    _describe(settings, source, config, prompts, compute)
    if settings.dry_run:
        return finish_dry_run(
            "draft", settings, inputs, str(compute), _preview(settings, source, config, prompts, compute)
        )

    with open_run(
        "draft", settings, source.fingerprint() | inputs, str(compute), [PROMPTS, ANSWERS, DRAFTER, "sglang.log"]
    ) as run:
        stages, report, candidate = (
            Stages(settings, source, config, run),
            Report(headline=_HEADLINE),
            run.checkpoint / DRAFTER,
        )
        prompts = prompts.kept_in(run.folder)
        if "regenerate" in settings.stages:
            rules = Rules(encoder, source.tokenizer, source.stop_ids, settings.max_new_tokens, limit, context)
            prompts.tallies["regeneration"] = stages.regenerate(prompts, rules, compute)
            prompts.tallies["regeneration"].warn("regeneration")
            free_memory()
        answers = Answers(run.folder / ANSWERS, prompts.counts.total()) if (run.folder / ANSWERS).exists() else None
        if answers:
            report.metrics |= answers.counts
            report.metrics["rows_failed"] = (
                prompts.counts[TRAIN] + prompts.counts[VALIDATION] - answers.counts["rows_regenerated"]
            )

        if not given and {"train", "evaluate"} & set(settings.stages):
            if (run.folder / DRAFTER).exists():
                (run.folder / DRAFTER).replace(candidate)  # until it has passed again
            rows, validation = (
                stages.examples(prompts, answers, part, prompts.tallies["--data"]) for part in (TRAIN, VALIDATION)
            )
            if not candidate.exists():
                with stages.states(rows, validation, compute) as (cached, url):
                    files = [rows.shared_as(run.cache / TRAIN), validation.shared_as(run.cache / VALIDATION)]
                    on_each_rank(train_rank, run, source, compute, files, cached, url)
                free_memory()
            _judge_training(report, stages, validation, compute)
            free_memory()
        if "evaluate" in settings.stages and (given or candidate.exists()):
            held_out = [prompt.ids for prompt in prompts.of(HELD_OUT)]
            measure(report, Pair.load(given or candidate, source, settings, compute), held_out)
            free_memory()
            report.checks.append(
                check_lossless(given or candidate, source, settings, held_out[: settings.timed_prompts], compute)
            )
        elif "train" in settings.stages:
            report.checks.append(Check("acceptance", "skipped", "the evaluate stage has not run"))

        report.add_rows(prompts.tallies)
        report.metrics |= {f"{part}_prompts": count for part, count in prompts.counts.items()}
        outputs = {name: run.folder / name for name in (PROMPTS, ANSWERS, DRAFTER) if (run.folder / name).exists()}
        outputs |= {DRAFTER: candidate} if candidate.exists() and report.checks else {}
        if report.passed and (given or DRAFTER in outputs):
            report.notes += serving_notes(source, given or run.folder / DRAFTER, config, settings)
        return run.finish(report, outputs, sound=(PROMPTS, ANSWERS))


def train_rank(
    settings: DraftSettings,
    run: Run,
    source: ModelSource,
    compute: Compute,
    files: list[str],
    cached: bool,
    url: str | None,
) -> None:
    rows, validation = map(ExampleFile.opened, files)
    Stages(settings, source, new_config(settings, source), run).train(rows, validation, cached, url, compute)


def _check_stages(settings: DraftSettings, prompts: Prompts) -> None:
    """A stage that is left out must have left its result in --out."""

    def held(*names: str) -> bool:
        return (
            bool(settings.out)
            and not settings.overwrite
            and any(Path(settings.out or "", name).expanduser().exists() for name in names)
        )

    if "train" in settings.stages and not ("regenerate" in settings.stages or prompts.answered or held(ANSWERS)):
        raise InputError(
            "A drafter must learn from its target's own answers. Add regenerate to --stages, name the run that has "
            f"them with --out, or give its {ANSWERS} as --data."
        )
    if "evaluate" in settings.stages and not (
        "train" in settings.stages or settings.drafter or held(DRAFTER, f"checkpoint/{DRAFTER}")
    ):
        raise InputError("There is no drafter to evaluate. Add train to --stages, or name one with --drafter or --out.")


def _judge_training(report: Report, stages: Stages, validation: ExampleFile, compute: Compute) -> None:
    run, progress = stages.run, stages.progress()
    if not progress.step:  # its checkpoint folder was deleted
        return
    report.metrics |= {"steps": progress.step, "best_step": progress.best_step}
    report.metrics["anchors_per_second"] = progress.trained_tokens / progress.seconds
    report.checks.append(finite_check(progress))
    report.plots.append(Plot("Loss", "step", "weighted nats", {"training": run.curve("train", "loss")}))
    curve = [(step, 1 / rounds) for step, rounds in run.curve("eval", "loss")]
    report.plots.append(Plot("Acceptance in training", "step", "tokens a round", {"validation": curve}))
    if progress.best_loss is not None:
        report.metrics["acceptance_length_training"] = trained = 1 / progress.best_loss
        if stages.settings.loads_target:
            pair = Pair.load(run.checkpoint / DRAFTER, stages.source, stages.settings, compute)
            report.checks.append(check_export(pair, validation, trained))
        else:
            load_drafter(run.checkpoint / DRAFTER, stages.source.config, compute)
            report.checks.append(
                Check("export", "skipped", "the target is not loaded here; the evaluate stage does so")
            )
    remove(stages.cache.folder.parent)


def _describe(settings: DraftSettings, source: ModelSource, config: Any, prompts: Prompts, compute: Compute) -> None:
    for name, tally in prompts.tallies.items():
        tally.warn(name)
    for warning in engine_warnings(source.config.model_type):
        console.warn(warning)
    console.say(
        f"A drafter of {config.num_hidden_layers} layers and {estimate.drafter_parameters(config):,} weights for "
        f"{source.name}, on its layers {config.dflash_config['target_layer_ids']} in blocks of {config.block_size}"
    )
    counts = ", ".join(f"{prompts.counts[part]} {part.replace('_', '-')}" for part in (TRAIN, VALIDATION, HELD_OUT))
    console.say(
        f"Prompts from {settings.data or 'the built-in sample'}: {counts}. {', '.join(settings.stages)} on {compute}"
    )


def _preview(settings: DraftSettings, source: ModelSource, config: Any, prompts: Prompts, compute: Compute) -> Report:
    tokens = sum(
        min(settings.max_length, len(each.ids) + settings.max_new_tokens) for each in prompts.of(TRAIN, VALIDATION)
    )
    beside = settings.states_from == "transformers" and not settings.cache_states
    target = empty_model(source.config, settings.trust_remote_code).num_parameters() if beside else 0
    memory, disk = estimate.training_bytes(settings, config, target, compute), estimate.state_bytes(config, tokens)
    steps = settings.total_steps(max(1, prompts.counts[TRAIN]))
    report = Report({"steps": steps, "memory_bytes": memory, "state_bytes": disk})
    report.add_rows(prompts.tallies)
    report.notes.append(
        f"Would take {steps} steps, with about {human_bytes(memory)} of memory on each device. "
        f"Cached hidden states of the first turns would take up to {human_bytes(disk)} of disk."
    )
    return report
