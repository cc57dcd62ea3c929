"""`--tasks`: public benchmarks, which lm-evaluation-harness asks and scores."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jobs.eval.estimate import with_needs
from jobs.eval.models import Model
from jobs.eval.settings import HARNESS_RESULTS, EvalSettings
from shared.data.rows import Row
from shared.errors import InputError, OutsideError, did_you_mean
from shared.evaluation.in_llama_cpp import GgufTokenizer
from shared.evaluation.local import LocalModel
from shared.evaluation.served import ServedModel
from shared.files import write_text
from shared.job import JobBase
from shared.logs import track
from shared.run.report import Check, Report, Table

try:
    import lm_eval
    from lm_eval.api.model import LM
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
except ImportError as error:
    raise InputError(
        f"--tasks needs lm-evaluation-harness ({error}). Install it with `pip install 'strop[lm-eval]'`, or in a "
        "checkout with `make lm-eval`."
    ) from error

_USUAL_PROMPT = 1024  # tokens, with a few examples
_ACCURACIES = ("exact_match", "acc_norm", "acc", "prompt_level_strict_acc")


class _Adapter(LM):  # type: ignore[misc]
    """A GGUF file or a server, for which the harness has no class that runs it as `eval` does."""

    def __init__(self, model: Model, settings: EvalSettings) -> None:
        super().__init__()
        self._model, self._settings = model, settings

    @property
    def tokenizer_name(self) -> str:
        return "strop"

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if isinstance(self._model, ServedModel):
            return json.dumps(chat_history)
        if add_generation_prompt:
            return self._model.tokenizer.template.prompt(chat_history, None)
        return self._model.tokenizer.template.prompt(chat_history[:-1], None) + chat_history[-1]["content"]

    def _batches(self, requests: list[Any]) -> Iterable[list[Any]]:
        size = self._settings.batch_size
        return track([requests[start : start + size] for start in range(0, len(requests), size)], self._model.name)

    def _generate(self, prompts: list[str], room: int) -> list[str]:
        model: Any = self._model
        if isinstance(model, ServedModel):
            return [reply.text for reply in model.complete_all([Row("--tasks", json.loads(x)) for x in prompts], room)]
        ids = [model.tokenizer.encode(prompt)[min(0, room - model.context) :] for prompt in prompts]
        return list(map(model.text_of, model.runtime.generate(ids, room, model.stop_ids)))

    def generate_until(self, requests: list[Any]) -> list[str]:
        answers = []
        for batch in self._batches(requests):
            prompts, options = zip(*(request.args for request in batch), strict=True)
            room = max(each.get("max_gen_toks", self._settings.max_new_tokens) for each in options)
            for request, own, text in zip(batch, options, self._generate(list(prompts), room), strict=True):
                stops = own.get("until") or []
                for stop in filter(None, [stops] if isinstance(stops, str) else stops):
                    text = text.partition(stop)[0]
                self.cache_hook.add_partial("generate_until", request.args, text)
                answers.append(text)
        return answers

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        model, results = self._model, []
        if not (isinstance(model, LocalModel) and isinstance(model.tokenizer, GgufTokenizer)):
            raise InputError("This task ranks given answers, and a chat server only writes them. Name a --model.")
        for batch in self._batches(requests):
            rows = [model.tokenizer.pair(*request.args) for request in batch]
            scores = model.runtime.score(rows, [len(row.answer) for row in rows])
            for request, row, (loss, logprobs) in zip(batch, rows, scores, strict=True):
                results.append((-loss, logprobs.argmax(-1).tolist() == row.answer))
                self.cache_hook.add_partial("loglikelihood", request.args, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        raise InputError("This task measures perplexity, which --tasks does only for a model's folder. Name that.")


def _evaluate(job: JobBase[EvalSettings], model: Model, system: str | None, manager: Any, cache: str) -> dict[str, Any]:
    settings = job.settings
    left_to_tasks = () if settings.smoke else job.spec.defaults
    with model.loaded():
        if isinstance(model, LocalModel) and model.config is not None:
            network, encoder = model.runtime.model, model.tokenizer.encoder  # type: ignore[attr-defined]
            switches = {"chat_template_args": dict(encoder.options.switches)}
            lm = HFLM(network, tokenizer=encoder.tokenizer, batch_size=settings.batch_size, **switches)
        else:
            lm = _Adapter(model, settings)
        try:
            results: dict[str, Any] = lm_eval.simple_evaluate(
                lm,
                tasks=list(settings.tasks or ()),
                task_manager=manager,
                limit=None if "eval_rows" in left_to_tasks else settings.eval_rows,
                gen_kwargs=None if "max_new_tokens" in left_to_tasks else {"max_gen_toks": settings.max_new_tokens},
                apply_chat_template=isinstance(model, ServedModel) or model.tokenizer.template.is_own,
                system_instruction=system,
                use_cache=cache,
                bootstrap_iters=1000,
            )
        except ConnectionError as error:
            raise OutsideError(f"The harness cannot fetch a task's rows: {error!s:.200}. Check the network.") from error
    return {
        key: results.get(key, {}) for key in ("results", "n-samples", "versions", "n-shot", "samples", "group_subtasks")
    }


def _accuracy(results: dict[str, Any], tasks: list[str] | None = None) -> float | None:
    """The mean of the tasks' accuracies, in which a group such as mmlu counts once.

    Of several ways to find the answer, the last counts.
    """
    groups, found = results["group_subtasks"], []
    for task in tasks or sorted(results["results"].keys() - set().union(*groups.values())):
        scores = {key.partition(",")[0]: value for key, value in results["results"].get(task, {}).items()}
        own = [scores[name] for name in _ACCURACIES if name in scores]
        found += own[:1] or ([_accuracy(results, groups[task])] if groups.get(task) else [])
    known = [each for each in found if each is not None]
    return statistics.fmean(known) if known else None


def run_tasks(
    job: JobBase[EvalSettings], models: dict[str, Model], systems: dict[str, str | None], report: Report
) -> int:
    settings, tasks = job.settings, job.settings.tasks or ()
    manager = TaskManager(include_defaults=not all(task.endswith(".yaml") for task in tasks))
    for task in tasks:
        if task not in manager.all_tasks and not (task.endswith(".yaml") and Path(task).is_file()):
            hint = did_you_mean(task, manager.all_tasks)
            raise InputError(f"--tasks: {task} is neither a task of the harness nor a .yaml file.{hint}")
    if settings.dry_run:
        local = [model for model in models.values() if isinstance(model, LocalModel)]
        asked = settings.eval_rows * len(settings.tasks or ())
        return job.finish(with_needs(report, settings, local, asked, _USUAL_PROMPT, job.compute))
    run = job.open_run([HARNESS_RESULTS])
    results = {
        name: _evaluate(job, x, systems[name], manager, str(run.checkpoint / name)) for name, x in models.items()
    }
    write_text(run.checkpoint / HARNESS_RESULTS, json.dumps(results, default=str))

    for name, each in results.items():
        suffix = "_against" if name == "against" else ""
        scores = {task: {key: x for key, x in own.items() if "," in key} for task, own in each["results"].items()}
        report.metrics |= {f"tasks{suffix}": scores, f"accuracy{suffix}": _accuracy(each)}
    rows = []
    for task, scores in report.metrics["tasks"].items():
        for key in (key for key in scores if "_stderr," not in key):
            others = [report.metrics["tasks_against"][task][key]] if settings.against else []
            rows.append(
                [task, key.removesuffix(",none"), scores[key], scores.get(key.replace(",", "_stderr,", 1)), *others]
            )
    columns = ["task", "metric", "score", "standard error", *(["against"] if settings.against else [])]
    report.overview = Table(f"lm-evaluation-harness {lm_eval.__version__}", columns, rows)
    report.add_figure("mean accuracy of the tasks", "accuracy", "%", {"against": "accuracy_against"})
    accuracy, other = (report.metrics.get(key) for key in ("accuracy", "accuracy_against"))
    if settings.min_accuracy is not None:
        report.checks.append(Check.at_least("min_accuracy", accuracy or 0, settings.min_accuracy, "the tasks' mean"))
    if settings.max_drop is not None:
        drop = round(other - accuracy, 12) if accuracy is not None and other is not None else float("nan")
        report.checks.append(Check.at_most("max_drop", drop, settings.max_drop, "the drop in the tasks' mean"))
    return job.finish(report, {HARNESS_RESULTS: run.checkpoint / HARNESS_RESULTS}, sound=[HARNESS_RESULTS])
