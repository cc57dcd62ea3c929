"""Prepare prompts, regenerate their answers, train a drafter on those, and have an engine decode with it."""

from pathlib import Path
from typing import Any

from jobs.draft.answers import Answers
from jobs.draft.data import Prompts, prepare, write_examples
from jobs.draft.dflash import method_of
from jobs.draft.estimate import drafter_parameters, estimate
from jobs.draft.evaluation import evaluate_stage
from jobs.draft.folder import drafter_folder, find_drafter, initial_config, load_drafter, new_config, shape_of
from jobs.draft.regenerate import regenerate
from jobs.draft.served import Measured, add_commands, choose_engine, engine_warnings
from jobs.draft.server_check import recorded_checks
from jobs.draft.settings import ANSWERS, DRAFTER, DRAFTER_GGUF, PROMPTS, TARGET_GGUF, DraftSettings
from jobs.draft.stock import check_target
from jobs.draft.target import STATES, embedding_scale, room_for_target
from jobs.draft.training import export_drafter, train_drafter
from jobs.draft.verify import (
    add_figures,
    new_report,
    verify_training,
)
from shared.data.split import HELD_OUT
from shared.engines.client import api_key
from shared.engines.install import require_python
from shared.errors import InputError
from shared.files import remove
from shared.job import Job, start_job
from shared.logs import logger
from shared.model.devices import free_memory
from shared.model.loading import empty_model, require_loadable
from shared.model.weights import open_weights
from shared.run.checkpoints import discard_if_damaged
from shared.run.identity import path_digests
from shared.run.outputs import withdraw
from shared.run.report import Check, Report
from shared.run.run import Run
from shared.training.checkpoints import read_progress
from shared.training.distributed import is_main_rank, leave_ranks, on_main_rank

_GGUF_FILES = (DRAFTER_GGUF, TARGET_GGUF)
_MEMORY_SHARE = 0.9


def run(given: DraftSettings) -> int:
    inputs = dict.fromkeys(("drafter", "init_drafter"), lambda name: path_digests(str(find_drafter(name))))
    with start_job("draft", given, inputs, num_hidden_layers=4) as job:
        config, given_drafter, start = _choose_drafter(job)
        _decide_on_loading(job)
        settings, source, compute = job.settings, job.source, job.compute
        needs_own_drafter = not settings.drafter and ("train" in settings.stages or "evaluate" in settings.stages)

        # The main rank prepares the prompts, and refuses bad input before the run folder is touched.
        if is_main_rank():
            _check_target_can_run(job)
            engine = choose_engine(job, config)
            prompts = prepare(job)
            _check_stages(settings, prompts.answered)
            _log_plan(job, config, prompts)
            if _uses_weights(settings) and source.check_weights(settings.dry_run):
                open_weights(source, settings.trust_remote_code)  # refuses weights without an embedding or a head
            if settings.dry_run:
                return job.finish(estimate(settings, source, config, prompts, compute))
            if settings.loads_target or settings.regenerates_here:
                check_target(job, config.dflash_config["target_layer_ids"], (row.ids for row in prompts.of(HELD_OUT)))
                free_memory()
        run = job.open_run([PROMPTS, ANSWERS, DRAFTER, *_GGUF_FILES, "sglang.log", "served.log"])
        progress = read_progress(run.checkpoint)

        # It has the target answer them, and writes the examples to train on. The other ranks wait at `on_main_rank`.
        if is_main_rank():
            prompts.save(run.folder, job.row_counts)
            if "regenerate" in settings.stages:
                job.row_counts["regeneration"] = regenerate(job, run, config, prompts, progress.step > 0)
                free_memory()
            answers = Answers(run.folder / ANSWERS, prompts.sizes.total()) if (run.folder / ANSWERS).exists() else None
            if needs_own_drafter:
                write_examples(run.cache, prompts, answers, settings.max_length, job.row_counts["--data"])
                discard_if_damaged(run.checkpoint / DRAFTER)

        # Every rank trains, unless an earlier attempt has left a drafter.
        trains = on_main_rank(lambda: needs_own_drafter and not drafter_folder(run).exists())
        if trains:
            state_scale = train_drafter(job, run, progress, config, start)
            free_memory()
        was_main_rank = leave_ranks()
        if not was_main_rank:
            return 0

        # The main rank saves the best step, loads it again, and decodes the held-out prompts with it.
        report = new_report(prompts, answers)
        report.checks += recorded_checks(run)
        if trains and progress.best_loss is not None:
            export_drafter(run.checkpoint, progress, state_scale, config, source.config)
        if needs_own_drafter and progress.step:  # 0 if the checkpoint folder was deleted
            verify_training(report, job, run, progress)
            remove(run.checkpoint / STATES)
            free_memory()
        drafter = given_drafter or drafter_folder(run)
        evaluates = "evaluate" in settings.stages and drafter.exists()
        measured: Measured | str = ""
        if evaluates:
            measured = evaluate_stage(report, drafter, start, config, engine, prompts, job, run)
        elif "train" in settings.stages:
            report.checks.append(Check("acceptance", "skipped", "the evaluate stage has not run"))

        add_figures(report)
        outputs = _outputs(run, report, evaluates and not given_drafter, evaluates)
        outputs |= measured.files if isinstance(measured, Measured) else {}
        if report.passed and (given_drafter or DRAFTER in outputs):
            add_commands(report, measured, given_drafter or run.final_folder / DRAFTER, config, job, run.final_folder)
        elif report.passed and drafter.exists():
            report.notes.append(
                f"There is no {DRAFTER}/ until it has passed evaluation. "
                f"Repeat the command with --stages evaluate --out {run.final_folder}."
            )
        return job.finish(report, outputs, sound=(PROMPTS, ANSWERS))


def _choose_drafter(job: Job[DraftSettings]) -> tuple[Any, Path | None, Path | None]:
    """The drafter's config, the folder of --drafter, and that of --init-drafter if it has weights."""
    settings, target = job.settings, job.source.config
    scale = embedding_scale(job.source, settings) if _uses_weights(settings) else 1
    if settings.drafter:
        folder = find_drafter(job.spec.pinned("drafter"))
        return load_drafter(folder, target, job.compute, scale).config, folder, None
    if not settings.init_drafter:
        return new_config(settings, job.source, scale), None, None
    path = find_drafter(job.spec.pinned("init_drafter"), "--init-drafter")
    config = initial_config(path, settings, job.spec.defaults, target, scale)
    is_shape = path.is_file() or [each.name for each in path.iterdir()] == ["config.json"]
    if is_shape:
        logger.info(f"--init-drafter {settings.init_drafter} gives a shape and no weights, so training starts afresh.")
    else:
        load_drafter(path, target, job.compute, scale)  # refuses weights that do not fit their config
    taken = shape_of(config) | {"method": method_of(config), "block_size": config.block_size}
    taken |= {"lr": settings.lr / 3} if "lr" in job.spec.defaults and not is_shape and not job.spec.resumes else {}
    job.spec.settings = settings.model_copy(update=taken)
    return config, None, None if is_shape else path


def _decide_on_loading(job: Job[DraftSettings]) -> None:
    """Leave the evaluation to the engine if no earlier stage loads the target, and it does not fit."""
    settings, without = job.settings, job.settings.model_copy(update={"load_target": False})
    if (
        settings.load_target is None
        and settings.loads_target
        and not (without.loads_target or settings.regenerates_here)
    ):
        size = empty_model(job.source.config, settings.trust_remote_code).num_parameters() * job.compute.dtype.itemsize
        if not settings.dry_run and on_main_rank(lambda: size > _MEMORY_SHARE * room_for_target(job.compute, settings)):
            logger.info("The target does not fit in transformers here, so the engine alone evaluates the drafter.")
            job.spec.settings = without


def _uses_weights(settings: DraftSettings) -> bool:
    """Training needs the target's embedding and head, even where SGLang computes the states."""
    return settings.loads_target or settings.regenerates_here or bool({"train", "evaluate"} & {*settings.stages})


def _check_target_can_run(job: Job[DraftSettings]) -> None:
    """Refuse an engine that is not installed, a malformed API key, or weights that transformers cannot run here."""
    for engine in job.settings.engines_to_start():
        require_python(engine, job.compute.device.type == "cuda")
    api_key(job.settings)
    if job.settings.loads_target or job.settings.regenerates_here:
        require_loadable(job.source.config)


def _check_stages(settings: DraftSettings, data_has_answers: bool) -> None:
    """Refuse to leave out a stage whose result is needed and is not in --out."""

    def in_out(name: str) -> bool:
        return settings.out is not None and not settings.overwrite and Path(settings.out, name).expanduser().exists()

    has_answers = "regenerate" in settings.stages or data_has_answers or in_out(ANSWERS)
    if "train" in settings.stages and not has_answers:
        raise InputError(
            "A drafter must learn from its target's own answers. Add regenerate to --stages, name the run that has "
            f"them with --out, or give its {ANSWERS} as --data."
        )
    has_drafter = "train" in settings.stages or settings.drafter or in_out(DRAFTER) or in_out(f"checkpoint/{DRAFTER}")
    if "evaluate" in settings.stages and not has_drafter:
        raise InputError("There is no drafter to evaluate. Add train to --stages, or name one with --drafter or --out.")


def _log_plan(job: Job[DraftSettings], config: Any, prompts: Prompts) -> None:
    for warning in engine_warnings(job.source.config, config):
        logger.warning(warning)
    logger.info(
        f"A drafter of {config.num_hidden_layers} layers and {drafter_parameters(config):,} weights for "
        f"{job.source.name}, on its layers {config.dflash_config['target_layer_ids']} in blocks of {config.block_size}"
    )
    logger.info(f"Prompts from {job.settings.data_name}: {prompts}. {', '.join(job.settings.stages)} on {job.compute}")


def _outputs(run: Run, report: Report, evaluated_own_drafter: bool, evaluated: bool) -> dict[str, Path]:
    """The files to publish. A drafter that passed an earlier evaluation loses its final name if a check fails now."""
    if not report.passed and (run.folder / DRAFTER).exists():
        withdraw(run.folder, DRAFTER, run.checkpoint / DRAFTER)
    for name in _GGUF_FILES if evaluated or not report.passed else ():  # an earlier evaluation's
        if (run.folder / name).exists():
            remove(withdraw(run.folder, name, run.cache / name))
    names = PROMPTS, ANSWERS, DRAFTER, *_GGUF_FILES
    outputs = {name: run.folder / name for name in names if (run.folder / name).exists()}
    if evaluated_own_drafter:
        outputs[DRAFTER] = drafter_folder(run)
    return outputs
