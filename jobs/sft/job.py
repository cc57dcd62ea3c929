"""Fine-tune a model on its answers, save it, and check the saved folder as a user would load it."""

from dataclasses import asdict
from pathlib import Path

from jobs.sft.data import discard_examples, length_metrics, prepare_examples
from jobs.sft.estimate import estimate, save_config
from jobs.sft.loss import can_pack, make_task
from jobs.sft.model import InitialModel, SpecialTokens, find_special_tokens
from jobs.sft.settings import ADAPTER, MODEL, SftSettings
from jobs.sft.stock import check_forward
from jobs.sft.tokenizer import template_digests, tokenizer_digests
from jobs.sft.verify import add_figures, check_updated, training_report, verify_saved_model
from shared.data.examples import ExampleFile
from shared.errors import InputError
from shared.evaluation.commands import job_command, next_commands
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.in_torch import in_memory
from shared.job import start_job
from shared.logs import logger
from shared.model.devices import free_memory
from shared.model.loading import empty_model, is_quantised
from shared.training.checkpoints import best_weights, discard_tensors, read_progress
from shared.training.distributed import is_main_rank, leave_ranks, on_main_rank
from shared.training.loop import Trainer, train


def run(given: SftSettings) -> int:
    inputs = {"tokenizer": tokenizer_digests, "template": template_digests}
    with start_job("sft", given, inputs, check_tokenizer=not given.tokenizer) as job:
        settings, source, compute = job.settings, job.source, job.compute
        if is_quantised(source.config):
            raise InputError("--model is a quantised checkpoint, which cannot be trained. Name the full-precision one.")
        empty_model(source.config, settings.trust_remote_code)  # refuses what is no causal language model

        # The main rank reads the data, and refuses bad input before the run folder is touched. Only it has `data`
        # and `found`: `on_main_rank` calls its function there alone, and sends the result to all ranks.
        if is_main_rank():
            data = prepare_examples(job)
            unloaded = in_memory(None, source.config, data.encoder.base, [])
            accuracy = HeldOutAccuracy(settings, data.to_score, unloaded, compute)
            method = f"LoRA of rank {settings.lora_rank}" if settings.lora_rank else "Full tuning"
            layout = "flat batches" if can_pack(source.config, data.encoder.max_length) else "one row a pass"
            logger.info(f"{method} of {source.name}, in {layout}, on {settings.ranks} x {compute}")
            source.check_weights(settings.dry_run)
            if settings.config_to:
                save_config(source, data.encoder.tokenizer, Path(settings.config_to).expanduser())
            if settings.dry_run:
                return job.finish(estimate(settings, data, compute))
            found = find_special_tokens(source, data.encoder, settings.trust_remote_code)  # loads the weights

        # Start or resume. If --out holds this run finished, the job ends here with that run's exit code.
        run = job.open_run([MODEL, ADAPTER] if settings.lora_rank else [MODEL])
        initial = InitialModel(settings, source.folder, SpecialTokens(**on_main_rank(lambda: asdict(found))))

        # Every rank trains, unless an earlier attempt has finished that.
        progress = read_progress(run.checkpoint)
        if not progress.finished:
            paths = on_main_rank(lambda: data.keep(run.checkpoint, job.row_counts))
            rows, validation, held_out = map(ExampleFile, paths)
            source.weight_files()  # a node may have a cache of its own to fill
            max_length = on_main_rank(lambda: data.encoder.max_length)
            task = make_task(initial.build()[0], settings, max_length, compute)
            loaded_in = next(task.module.parameters()).dtype
            trainer = Trainer(task, settings, compute)
            if not progress.step:
                check_forward(trainer, initial, source, rows, compute, loaded_in)
            train(trainer, rows, validation, progress, run, held_out)
            del task, trainer
        free_memory()  # on every rank, because under FSDP the checks spread the model over this node's GPUs
        was_main_rank = leave_ranks()
        if not was_main_rank:
            return 0

        # The main rank saves the best step, and loads it again with stock transformers.
        report, outputs = training_report(progress, run), None
        report.metrics |= length_metrics(data)
        if progress.best_loss is not None:
            weights = best_weights(run.checkpoint, progress)
            outputs, largest_update = initial.export(weights, data.encoder.tokenizer, source, run.checkpoint, compute)
            report.checks.append(check_updated(largest_update))
            trained_loss = progress.best_loss if progress.held_out_loss is None else progress.held_out_loss
            verify_saved_model(report, initial, outputs, trained_loss, data, accuracy, compute)
        add_figures(report)
        if report.passed:
            folder = run.final_folder
            report.commands = next_commands(folder, settings, bool(accuracy.questions), MODEL)
            report.commands["Quantise it"] = job_command("qat", folder / MODEL, folder, settings, "--format", "q4_k_m")
        exit_code = job.finish(report, outputs)
        if report.passed:
            discard_tensors(run.checkpoint)
            discard_examples(run.checkpoint)
        return exit_code
