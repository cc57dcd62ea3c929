"""Have one or two models answer the rows, score the answers, and keep them all."""

from jobs.eval import verify
from jobs.eval.answering import answer_all
from jobs.eval.data import read_questions
from jobs.eval.estimate import estimate
from jobs.eval.models import open_models, trained_prompting
from jobs.eval.settings import ANSWERS, EvalSettings
from shared.data.reading import with_system
from shared.evaluation.accuracy import Answers, add_accuracy, check_accuracy
from shared.evaluation.local import LocalModel
from shared.evaluation.opening import any_model_digests
from shared.evaluation.questions import Question
from shared.job import start_job_without_model
from shared.logs import logger
from shared.run.identity import Inputs, path_digests
from shared.run.report import Report


def _task_digests(tasks: str | tuple[str, ...]) -> dict[str, str]:
    names = [tasks] if isinstance(tasks, str) else tasks
    return {path: digest for name in names for path, digest in (path_digests(name) or {name: name}).items()}


def _inputs(settings: EvalSettings) -> Inputs:
    """A server counts by its address alone."""
    models = {"model": not (settings.server or settings.smoke), "against": not settings.is_against_server}
    read = [name for name, is_local in models.items() if is_local and not settings.dry_run]
    return {**dict.fromkeys(read, any_model_digests), "tasks": _task_digests}


def run(given: EvalSettings) -> int:
    with start_job_without_model("eval", given, _inputs(given)) as job:
        # Bad input is refused before the run folder is touched, and before any weights are read.
        settings, report, models = job.settings, Report(), open_models(job)
        local = [model for model in models.values() if isinstance(model, LocalModel)]
        names = {"model": settings.server or settings.model, "against": settings.against}
        trained = {name: trained_prompting(settings, names[name] or "") for name in reversed(models)}
        # A model without a system prompt of its own gets the other's, so that both are asked alike.
        system = settings.system or next(filter(None, (each.system for each in trained.values())), None)
        systems = {name: settings.system or each.system or system for name, each in trained.items()}
        if system and not settings.system:
            report.notes.append("Rows without a system prompt got the one that the model was trained with.")
        rows = ", ".join(settings.tasks or ()) or settings.scored_data_name
        report.subject = f"Scoring {' against '.join(model.name for model in reversed(models.values()))} on {rows}"
        if settings.tasks:
            from jobs.eval.harness import run_tasks

            return run_tasks(job, models, systems, report)
        metric, questions = read_questions(job, local, system, trained["model"].labels, report)
        for each in (model for model in local if model.lost):
            report.notes.append(f"{each.name} does not see all of a row: {each.lost}. A server would do the same.")
        logger.info(f"{report.subject}: {len(questions):,} rows by {metric.name}, on {job.compute}")
        if settings.dry_run:
            report.metrics |= {"metric": metric.name, "rows_scored": len(questions)}
            return job.finish(estimate(report, settings, local, questions, job.compute))
        run = job.open_run([ANSWERS])

        # One model is in memory at a time. What an earlier attempt has answered is read from its checkpoints.
        answers = {}
        for name, model in models.items():
            asked = [Question(with_system(question.row, systems[name])) for question in questions]
            replies = answer_all(model, name, asked, run, for_kl=len(local) == 2)
            title, suffix = ("against", "_against") if name == "against" else ("model", "")
            answers[name] = Answers(title, suffix, replies, metric.score(questions, replies))
        own, other = answers["model"], answers.get("against")

        add_accuracy(report, metric, questions, own, other)
        report.checks += check_accuracy(settings, own, other, report.metrics, by_default=False)
        verify.add_replies(report, settings, own, other)
        file = verify.write_answers(run.checkpoint / ANSWERS, questions, own, other)
        report.commands["Try it by hand"] = verify.chat_command(settings)
        return job.finish(report, {ANSWERS: file}, sound=[ANSWERS])
