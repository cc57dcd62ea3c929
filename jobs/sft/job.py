"""Fine-tune a model on its answers, save it, and check the saved folder as a user would load it."""

import shlex
from dataclasses import asdict
from pathlib import Path

from jobs.sft.data import discard_examples, length_metrics, prepare_examples, reference_file
from jobs.sft.dpo import on_pairs, with_reference
from jobs.sft.estimate import estimate, save_config
from jobs.sft.lora import adapter_digests, check_adapter, find_adapter, trained_weights, with_base_of_adapter
from jobs.sft.loss import layout_of, make_task
from jobs.sft.model import InitialModel, SpecialTokens, find_special_tokens
from jobs.sft.quantised import bits_of, check_quantisation
from jobs.sft.settings import ADAPTER, MODEL, SftSettings
from jobs.sft.stock import check_forward, stock_results
from jobs.sft.tokenizer import template_digests, tokenizer_digests
from jobs.sft.verify import add_figures, check_updated, training_report, verify_saved_model
from shared.data.examples import ExampleFile
from shared.evaluation.commands import job_command, next_commands
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.in_torch import in_memory
from shared.files import read_json_or_empty
from shared.job import start_job
from shared.logs import logger
from shared.model.adapters import ADAPTER_CONFIG, with_own_tokenizer
from shared.model.devices import free_memory
from shared.model.loading import empty_model
from shared.run.report import Report
from shared.training.checkpoints import best_weights, discard_tensors, read_progress
from shared.training.distributed import is_main_rank, leave_ranks, on_main_rank
from shared.training.loop import Trainer, train


def run(given: SftSettings) -> int:
    inputs = {"tokenizer": tokenizer_digests, "template": template_digests, "adapter": adapter_digests}
    with start_job("sft", with_base_of_adapter(given), inputs, check_tokenizer=not given.tokenizer) as job:
        settings, compute, built_in = job.settings, job.compute, job.spec.built_in
        check_quantisation(job.source.config, settings)
        skeleton = empty_model(job.source.config, settings.trust_remote_code)  # refuses what is no causal model
        earlier = find_adapter(job.spec.pinned("adapter")) if settings.adapter else None
        if earlier:
            check_adapter(earlier, settings, job.source.folder)
            job.source = with_own_tokenizer(job.source, earlier, settings.trust_remote_code)
        source = job.source
        adapter_weights = trained_weights(skeleton, settings, earlier) if settings.trains_adapter else 0
        on_all_linear, balances = built_in.value("lora_on_all_linear", False), built_in.value("balancing_loss", True)

        # The main rank reads the data, and refuses bad input before the run folder is touched. Only it has `data`
        # and `found`: `on_main_rank` calls its function there alone, and sends the result to all ranks.
        if is_main_rank():
            data = prepare_examples(job)
            unloaded = in_memory(None, source.config, data.encoder.base, [])
            accuracy = HeldOutAccuracy(settings, data.to_score, unloaded, compute)
            method = f"LoRA with {adapter_weights:,} weights" if adapter_weights else "Full tuning"
            base = f"{source.name} in {bits} bits" if (bits := bits_of(source.config, settings)) else source.name
            logger.info(f"{method} of {base}, in {layout_of(source.config)}, on {settings.ranks} x {compute}")
            source.check_weights(settings.dry_run)
            if settings.config_to:
                save_config(source, data.encoder.tokenizer, Path(settings.config_to).expanduser())
            if settings.dry_run:
                return job.finish(estimate(settings, source, data, compute, adapter_weights))
            found = find_special_tokens(source, data.encoder, settings, earlier)  # loads the weights

        # Start or resume. If --out holds this run finished, the job ends here with that run's exit code.
        run = job.open_run(settings.outputs)
        tokens = SpecialTokens(**on_main_rank(lambda: asdict(found)))
        initial = InitialModel(settings, source, tokens, earlier, on_all_linear)

        # Every rank trains, unless an earlier attempt has finished that.
        progress = read_progress(run.checkpoint)
        if not progress.finished:
            parts = list(map(ExampleFile, on_main_rank(lambda: data.keep(run.checkpoint, job.row_counts))))
            source.weight_files()  # a node may have a cache of its own to fill
            model = initial.build(compute)[0]
            loaded_in, expected = model.dtype, None if progress.step else stock_results(initial, model, parts[0])
            task = make_task(model, settings, compute, balances)
            trainer = Trainer(on_pairs(task, settings.beta) if settings.reads_pairs else task, settings, compute)
            if not progress.step:
                check_forward(trainer, initial, parts[0], compute, loaded_in, expected)
            rows, validation, held_out = (
                with_reference(trainer, parts, reference_file(run.checkpoint), progress)
                if settings.reads_pairs
                else parts
            )
            train(trainer, rows, validation, progress, run, held_out, settings.patience)
            del model, task, trainer
        free_memory()  # on every rank, because under FSDP the checks spread the model over this node's GPUs
        was_main_rank = leave_ranks()
        if not was_main_rank:
            return 0

        # The main rank saves the best step, and loads it again with stock transformers.
        sizes = length_metrics(data, settings)
        report, outputs = training_report(progress, run, settings, sizes["training_examples"]), None
        report.metrics |= sizes
        if progress.best_loss is not None:
            weights = best_weights(run.checkpoint, progress)
            outputs, largest_update = initial.export(weights, data.encoder.tokenizer, run.checkpoint, compute)
            report.checks.append(check_updated(largest_update))
            trained_loss = progress.best_loss if progress.held_out_loss is None else progress.held_out_loss
            verify_saved_model(report, initial, outputs, trained_loss, data, accuracy, compute)
        add_figures(report, settings)
        if report.passed and outputs:
            report.commands = next_commands(run.final_folder, settings, bool(accuracy.questions), settings.outputs[0])
            _add_next_step(report, initial, outputs, run.final_folder)
        exit_code = job.finish(report, outputs)
        if report.passed:
            discard_tensors(run.checkpoint)
            discard_examples(run.checkpoint)
        return exit_code


def _add_next_step(report: Report, initial: InitialModel, outputs: dict[str, Path], folder: Path) -> None:
    settings = initial.settings
    if settings.merge:
        report.commands["Quantise it"] = job_command("qat", folder / MODEL, folder, settings, "--format", "q4_k_m")
        return
    config, adapter = read_json_or_empty(outputs[ADAPTER] / ADAPTER_CONFIG), str(folder / ADAPTER)
    if config["trainable_token_indices"] or config.get("target_parameters"):
        report.notes.append("The adapter trains token rows or experts. peft loads it; to serve it, let sft merge it.")
        return
    rank = next((each for each in (8, 16, 32, 64, 128, 256, 320) if each >= config["r"]), 512)  # those that vLLM has
    words = ["vllm", "serve", config["base_model_name_or_path"], "--host", "127.0.0.1", "--enable-lora"]
    words += ["--max-lora-rank", str(rank), "--lora-modules", f"tuned={adapter}", "--generation-config", adapter]
    words += ["--tokenizer", adapter] * (outputs[ADAPTER] / "tokenizer_config.json").exists()
    report.commands["Serve it"] = shlex.join(words)
