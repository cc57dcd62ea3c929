"""Plan a split KV cache, check that it is correct, and only then measure its quality and its speed."""

import shlex

import torch

from jobs.bench.data import read_data
from jobs.bench.distillation import heal
from jobs.bench.duo_attention import score_heads
from jobs.bench.estimate import estimate
from jobs.bench.model import ModelLoader, check_supported, max_context
from jobs.bench.plan import Plan, Ranking, plan_digests, read_ranking
from jobs.bench.quality import measure_quality, report_quality
from jobs.bench.results import baseline_digests, compare_with_baseline, read_baseline, report_timing, write_results
from jobs.bench.served import check_servable, serving_command, verify_served
from jobs.bench.settings import CSV, LOG, RESULTS, BenchSettings
from jobs.bench.tasks import check_drop, measure_tasks, report_tasks
from jobs.bench.timing import sweep
from jobs.bench.verify import gate_length, report_gate, verify_cache
from shared.errors import InputError
from shared.job import Job, start_job
from shared.logs import logger
from shared.model.loading import require_loadable
from shared.model.weights import open_weights
from shared.run.built_in import BuiltIn
from shared.run.plots import Map
from shared.run.report import Report

_SHARE, _SINKS, _WINDOW, _LENGTH = 0.25, 4, 256, 2048
_BY_LAYER = {"global_heads": 0.5, "heal_steps": 100, "max_drop": 0.5}


def run(given: BenchSettings) -> int:
    with start_job("bench", given, {"plan": plan_digests, "baseline": baseline_digests}) as job:
        by_layer = job.settings.granularity == "layer"
        if by_layer:
            left_out = [name for name in ("heal_steps", "max_drop") if getattr(job.settings, name) is None]
            defaults = {name: job.spec.built_in.value(name, _BY_LAYER[name]) for name in left_out}
            job.spec.settings = job.settings.model_copy(update=defaults)
        settings, source, compute = job.settings, job.source, job.compute

        # Bad input is refused before the run folder is touched.
        check_supported(source, settings.trust_remote_code)
        require_loadable(source.config)
        if by_layer:
            check_servable(job)
        ranking = read_ranking(settings.plan, source.config) if settings.plan else None
        baseline = read_baseline(settings.baseline) if settings.baseline else None
        shares, sinks, window = _plan_sizes(settings, ranking, job.spec.built_in)
        dense = Plan.dense(source.config, sinks, window)
        if not dense.layers:
            raise InputError("Every layer of --model has a native sliding window, so there is nothing to plan.")
        data = read_data(job, *_row_lengths(job, dense), dense)
        logger.info(f"{', '.join(shares)} of {source.name} with {sinks} sinks and a window of {window}, on {compute}")
        if source.check_weights(settings.dry_run):
            open_weights(source, settings.trust_remote_code)  # refuses weights without an embedding or a head
        if settings.dry_run:
            return job.finish(estimate(settings, data, compute))
        per_plan = [each for name in shares for each in (f"plan-{name}.json", f"model-{name}")]
        run = job.open_run([RESULTS, CSV, LOG, *per_plan])
        models = ModelLoader(source.folder, settings.trust_remote_code, compute)

        # The gate: cached logits must equal uncached ones. A resumed run repeats it, as its hardware may differ.
        # Dense goes first, against stock transformers, because ranking the heads relies on the same code.
        report, ids = Report(), data.batch(2, gate_length(dense)).to(compute.device)
        verify_cache(report, "dense", models.load(dtype=torch.float32), dense, ids, settings.graphs)
        if not report.passed:
            report_gate(report)
            return job.finish(report)

        # Rank the heads, and keep the best of them global in each plan.
        scores = (ranking.scores if ranking else score_heads(settings, models, data, run)) * dense.is_global
        report.plots.append(Map("How much each head needs distant tokens", "layer", "KV head", scores.tolist()))
        plans, outputs = {"dense": dense}, {}
        for name, share in shares.items():
            plan = plans[name] = dense.keeping(share, scores, by_layer)
            outputs[f"plan-{name}.json"] = plan.write(run.checkpoint / f"plan-{name}.json", share)
            report.plots.append(Map(f"Global heads of {name}", "layer", "KV head", plan.is_global.float().tolist()))

        # Each plan goes through the gate.
        for name in shares:
            verify_cache(report, name, models.load(dtype=torch.float32), plans[name], ids, settings.graphs)
        if report.passed and compute.dtype != torch.float32:
            for name, plan in plans.items():
                verify_cache(report, f"{name}-bf16", models.load(), plan, ids, settings.graphs)

        # Heal and save each plan that has local heads, and put the saved model through the gate too.
        saved = {}
        for name, plan in plans.items():
            if report.passed and settings.writes_models and not plan.is_dense:
                saved[name] = outputs[f"model-{name}"] = heal(name, plan, shares[name], settings, models, data, run)
        healed = saved if settings.heal_steps else {}
        for name, folder in healed.items():
            plan = plans[name]
            verify_cache(report, f"{name}-healed", models.load(folder, torch.float32), plan, ids, settings.graphs)
        report_gate(report)
        if not report.passed:
            return job.finish(report, outputs)

        # Only a correct cache is measured: its quality, its model in vLLM, and its speed.
        report_quality(report, measure_quality(plans, healed, settings, models, data, run), healed, run)
        judged = {name: f"{name}-healed" if name in healed else name for name in shares}
        variants = {"dense": (dense, None)} | {judged[name]: (plans[name], healed.get(name)) for name in shares}
        report_tasks(report, measure_tasks(variants, settings, models, data, run))
        too_poor = set() if settings.max_drop is None else check_drop(report, judged, settings.max_drop)
        servable = {name: (plans[name], folder) for name, folder in saved.items() if by_layer}
        unserved = verify_served(report, servable, job, models, data, run) if servable else set()
        results = sweep(plans, settings, models, data, run)
        report_timing(report, results)
        if baseline:
            compare_with_baseline(report, results, baseline, settings.fail_on_regression)
        outputs |= write_results(results, run.checkpoint)

        # A regression, or one plan's poor quality, does not make the measurements or the other plans wrong.
        failed = {check.name for check in report.checks if check.status == "failed"}
        rejected = {f"model-{name}" for name in saved if f"healed_{name}" in failed or name in too_poor | unserved}
        rejected |= {f"plan-{name}.json" for name in too_poor}
        if report.passed:
            for name in servable:
                report.commands[f"Serve {name}"] = serving_command(run.final_folder / f"model-{name}", job)
            again = ["--config", str(run.final_folder / "settings.yaml"), "--baseline", str(run.final_folder)]
            report.commands["Compare a later run with this one"] = shlex.join(["strop", "bench", *again])
        return job.finish(report, outputs, sound=() if "kv_bytes" in failed else outputs.keys() - rejected)


def _plan_sizes(
    settings: BenchSettings, ranking: Ranking | None, built_in: BuiltIn
) -> tuple[dict[str, float], int, int]:
    """Each plan's share of global heads by its name, the sinks and the window. Flags beat --plan and the defaults."""
    share, by_layer = ranking.share if ranking else None, settings.granularity == "layer"
    if share is None:
        share = built_in.value("global_heads", _BY_LAYER["global_heads"] if by_layer else _SHARE)
    elif by_layer and ranking and (ranking.scores != ranking.scores[:, :1]).any():
        raise InputError(f"--plan {settings.plan} splits layers by head. Leave out that, or --granularity layer.")
    elif settings.global_heads:
        raise InputError(f"--plan {settings.plan} fixes which heads are global. Leave out --global-heads.")
    sinks = ranking.sinks if ranking else built_in.value("sinks", _SINKS)
    window = ranking.window if ranking else built_in.value("window", _WINDOW)
    shares = {f"q{100 * each:.4g}": each for each in settings.global_heads or [share]}
    sinks = sinks if settings.sinks is None else settings.sinks
    return shares, 0 if by_layer else sinks, settings.window or window


def _row_lengths(job: Job[BenchSettings], dense: Plan) -> tuple[int, int]:
    """The tokens in a row for quality, and in the longest row of all, which must fit the model's context."""
    settings, context = job.settings, max_context(job.source.config)
    length = settings.length or min(job.spec.built_in.value("length", _LENGTH), context)
    needs = {
        "--prefix-lengths and --decode-steps": max(settings.prefix_lengths) + settings.decode_steps,
        "--length": length,
        "--task-lengths": max(settings.task_lengths or [length]),
        "--train-length": settings.train_length or length,
        "--sinks and --window, which are checked over two windows": gate_length(dense),
    }
    for flags, tokens in needs.items():
        if tokens > context:
            raise InputError(f"This run needs {tokens} tokens, and the model's context is {context}. Lower {flags}.")
    return length, max(needs.values())
