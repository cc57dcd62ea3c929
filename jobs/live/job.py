"""Map a serving engine's weights, train them one checked update at a time, and save the result."""

import shlex
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jobs.live import verify
from jobs.live.data import Data, check_has_data
from jobs.live.estimate import check_first_gradient, engine_share, estimate, why_no_engine
from jobs.live.gradients import Reference, SharedModel
from jobs.live.model import check_architecture, model_on, save_served
from jobs.live.served import Served, attach, check_earlier_run, check_same_model, check_served_dtype, start
from jobs.live.settings import MODEL, OPTIMIZER, LiveSettings
from jobs.live.smoke import run_without_engine
from jobs.live.snapshots import WEIGHTS, open_part
from jobs.live.updates import UpdateLoop
from shared.data.sources import data_digests
from shared.engines.client import api_key
from shared.engines.install import find_python, require_python
from shared.errors import InputError
from shared.evaluation.commands import next_commands
from shared.job import Job, start_job
from shared.logs import logger, track
from shared.model.devices import free_memory, limit_kernel_caches
from shared.model.stock import check_against_stock
from shared.model.weights import open_weights
from shared.run.identity import path_digests
from shared.run.record import ROLLBACK
from shared.run.report import Check, Report

_LOG = "engine.log"


def run(settings: LiveSettings) -> int:
    check_has_data(settings)
    api_key(settings)  # refuses a malformed one
    with attach(settings, settings.server) if settings.server else nullcontext() as served:
        # An engine that runs already is repaired before all else. --recover and --rollback end there.
        if served:
            if settings.dry_run and served.shared.state.unsafe:
                raise InputError("A trainer was killed in an update of this engine. Run --recover first.")
            recovered = served.recover()
            if settings.recover and not recovered:
                logger.info("No update was left open, so there is nothing to recover.")
            if settings.rollback:
                served.roll_back(Path(settings.rollback).expanduser())
            if settings.recover or settings.rollback:
                return 0
            if "model" not in settings.model_fields_set:
                settings = settings.model_copy(update={"model": served.shared.manifest["model"]})
        inputs: dict[str, Any] = dict.fromkeys(("kl_data", "recall_data"), partial(data_digests, held_out=True))
        inputs |= {} if settings.optimizer_state == "none" else {"optimizer_state": path_digests}
        with start_job("live", settings, inputs, device=str(served.shared.device) if served else None) as job:
            return _run_job(job, served)


def _run_job(job: Job[LiveSettings], served: Served | None) -> int:
    settings, source, compute = job.settings, job.source, job.compute
    on_gpu = compute.device.type == "cuda"
    engine_name = settings.chosen_engine(on_gpu)

    # Refuse bad input before the run folder is touched or an engine is started, which takes minutes.
    check_architecture(source, settings.trust_remote_code)
    if served:
        check_same_model(served.shared.manifest["model"], source, settings.trust_remote_code)
    else:
        check_served_dtype(settings, source, engine_name)
    check_earlier_run(served, settings, job.spec.resumes)
    data = Data(job, served.engine.context if served else None)
    if source.check_weights(settings.dry_run and not served):
        open_weights(source, settings.trust_remote_code)  # the config then says whether the head is tied
    report = estimate(settings, source, data, compute)

    # A dry run may have to do without an engine, and so may a smoke run.
    if not served:
        gpu_share = engine_share(report, compute)
        reason = settings.dry_run and why_no_engine(source, report.metrics["weight_bytes"], compute, settings.for_gpu)
        if reason:
            report.checks += [Check(name, "skipped", reason) for name in ("scoring", "decoding")]
            return job.finish(report)
        if settings.smoke and not settings.dry_run and data.train and not find_python(engine_name, on_gpu):
            folder = job.open_run([MODEL, OPTIMIZER, _LOG]).checkpoint / MODEL
            return job.finish(run_without_engine(job, data.train, folder), {MODEL: folder})
        require_python(engine_name, on_gpu)
        open_weights(source, settings.trust_remote_code)  # a dry run has not fetched them yet

    # Start the engine unless one is attached, and build the trainer's model on its memory.
    run = None if settings.dry_run else job.open_run([MODEL, OPTIMIZER, _LOG])
    if not served:
        log = run.log_file(_LOG) if run else job.scratch / _LOG
        served = job.stack.enter_context(start(settings, source, compute, log, gpu_share))
    limit_kernel_caches()
    module = model_on(served.shared.tensors, source.config, settings.trust_remote_code)
    model = SharedModel(module, compute, settings.train_context)
    # `scoring` would agree with an engine that has loaded the files wrongly. A trained one no longer has their weights.
    if not served.shared.state.version:
        rows, held_in = (example.ids for example in data.guard), module.lm_head.weight.dtype
        check_against_stock(source, settings.trust_remote_code, rows, model.activations, compute, held_in)
    checks = verify.ServerChecks(served.engine, model, data.guard, settings.max_gap, settings.max_regression)
    if not run:
        batch = data.train.batch(0, settings.batch_size, settings.seed) if data.train else data.guard
        check_first_gradient(report, model, batch)
        report.checks += checks.agreement([*batch, *data.guard])
        return job.finish(report)
    where = f"{served.shared.manifest['engine']} at {served.engine.client.url}"
    logger.info(f"Training {source.name} inside {where}, on {compute}")
    return _train(job, data, UpdateLoop(served, model, checks, settings, run))


def _references(job: Job[LiveSettings], data: Data, loop: UpdateLoop) -> list[Reference]:
    """What the run's first weights predict on the rows of the KL term. On a GPU they borrow the gradients' room."""
    if not data.kl:
        return []
    first = open_part(loop.run.folder / ROLLBACK, WEIGHTS, loop.shared.tensors)
    tensors = {name: tensor.to(job.compute.device) for name, tensor in first.items()}
    model = SharedModel(model_on(tensors, job.source.config, job.settings.trust_remote_code), job.compute, False)
    references = [model.reference(example) for example in track(data.kl, "Reading the rows of the KL term")]
    del model, tensors
    free_memory()
    return references


def _train(job: Job[LiveSettings], data: Data, loop: UpdateLoop) -> int:
    settings, served, run, parameters = job.settings, loop.served, loop.run, loop.model.parameters
    report = Report()
    if settings.watch:
        data_name = " and ".join([settings.data_name] * bool(settings.data) + [f"the files of {settings.watch}"])
        report.subject = settings.SUBJECT.format(model=settings.model_name, data=data_name)

    # A new run begins only if the server computes what the trainer does.
    if not loop.resume():
        report.checks = loop.checks.agreement(data.guard)
        if not report.passed:
            report.notes.append("The server and the trainer differed before any update, so nothing was written.")
            return job.finish(report)
        recall = verify.recall(served.engine, data.questions, job.source, settings.sample_tokens)
        loop.begin(job.source.folder, logprob_gap=report.checks[0].value, recall=recall)
    loop.references = _references(job, data, loop)
    loop.checks.plant_probe()

    # Train on --data and then on each watched file, until an update fails a check.
    for file in data.files(loop.has_learnt):
        if not loop.train_on(file):
            refused = loop.progress.updates + 1
            report.notes.append(
                f"Update {refused} was refused. The engine has the weights from before it, bit for bit."
            )
            break
    report.checks = [Check(**each) for each in loop.progress.worst.values()] or report.checks
    if settings.watch:
        report.metrics["files_unreadable"] = len(data.unreadable)
        report.notes += [f"Not learnt: {problem}" for problem in data.unreadable.values()]

    # Undo the whole run if the server's loss on the examples has not fallen.
    verify.add_observations(report, loop.progress.observed.values(), job.source.tokenizer)
    if report.passed and "server_loss_after" in report.metrics:
        report.checks.append(verify.check_learnt(report.metrics))
        if not report.passed:
            served.roll_back(run.folder)
    if report.passed and data.questions:
        recall = verify.recall(served.engine, data.questions, job.source, settings.sample_tokens)
        report.metrics |= {"recall_before": loop.progress.start.get("recall"), "recall_after": recall}
    verify.add_updates(report, run, loop.progress.updates, loop.progress.start)
    verify.add_changed_weights(report, served.shared.tensors, run.folder / ROLLBACK)
    report.metrics["weight_version"] = served.shared.state.version or "default"
    report.metrics["optimizer_bytes"] = loop.optimizer.nbytes
    verify.add_figures(report)

    # Save the served weights, and load them again with stock transformers.
    outputs = {}
    if report.passed:
        outputs[MODEL] = save_served(parameters, job.source, run.checkpoint / MODEL, settings.trust_remote_code)
        outputs[OPTIMIZER] = loop.write_snapshot(run.checkpoint / OPTIMIZER, served.shared.state, weights=False)
        report.checks.append(verify.check_saved(parameters, outputs[MODEL], settings.trust_remote_code))
    if report.passed:
        report.commands = next_commands(run.final_folder, settings, False, MODEL)
    if loop.progress.updates and settings.engine_outlives_job:
        folder = run.final_folder if report.passed else run.folder
        undo = ["strop", "live", f"--server={served.engine.client.url}", f"--rollback={folder}"]
        if settings.share_dir:
            undo.append(f"--share-dir={served.shared.folder}")
        report.commands["Undo this run"] = shlex.join(undo)
    exit_code = job.finish(report, outputs)
    if report.passed:
        served.shared.state = replace(served.shared.state, optimizer=str((run.folder / OPTIMIZER).absolute()))
        loop.discard_checkpoints()
    return exit_code
