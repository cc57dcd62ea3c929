"""The rows to score, in the data's order, and the metric for them."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress

from jobs.eval.settings import EvalSettings
from shared.data.labels import MOST_LABELS, answer_of, as_label
from shared.data.reading import read_rows, with_system
from shared.data.rows import Row, RowCounts, UnusableRowError
from shared.data.sources import Source, find_input, find_source_or_sample
from shared.data.split import held_out_by, lacks_held_out
from shared.errors import InputError
from shared.evaluation.local import LocalModel
from shared.evaluation.metrics import Metric, choose_metric
from shared.evaluation.questions import Question
from shared.job import JobBase
from shared.run.lineage import runs_behind
from shared.run.record import content_ids
from shared.run.report import Report

_SAMPLE, _ROWS_TO_CHOOSE_BY = "sums.jsonl", 1000


def _rows(job: JobBase[EvalSettings], source: Source) -> Iterator[tuple[Row, bool]]:
    """Yield each row, and whether it is one to score. Repeated rows count each time."""
    run = job.settings.split_from
    if not run:
        counts = job.row_counts["--data"] = RowCounts()
        yield from ((row, True) for row in read_rows(source, job.settings.columns, counts))
        return
    store, held_out = job.read_rows("--data", source), set(held_out_by(run))
    if not held_out.issubset(store.question_digests()):
        raise lacks_held_out(store, run)
    yield from ((row, question in held_out) for question, row in store.in_file_order())


def read_questions(
    job: JobBase[EvalSettings],
    models: Iterable[LocalModel],
    system: str | None,
    trained_labels: list[str],
    report: Report,
) -> tuple[Metric, list[Question]]:
    """The first --eval-rows rows that the metric can score and all `models` can be asked, with `system` too."""
    settings = job.settings
    source = (
        find_input(job.spec, "eval_data") if settings.eval_data else find_source_or_sample(job.spec, "data", _SAMPLE)
    )
    rows = _rows(job, source)
    first = list(itertools.islice(rows, _ROWS_TO_CHOOSE_BY))
    suited = choose_metric(row for row, _ in first)
    if trained_labels and {as_label(answer_of(row)) for row, _ in first}.issubset(trained_labels):
        suited = "label"  # a few rows alone do not show that
    metric, counts = Metric(settings.metric or suited or "exact"), job.row_counts["--data"]
    questions, labels, unscored = list[Question](), dict[str, None](), 0
    for row, is_wanted in itertools.chain(first, rows):
        if metric.name == "label" and len(labels) < 10 * MOST_LABELS and answer_of(row):
            labels[answer_of(row)] = None
        if is_wanted and len(questions) >= settings.eval_rows:
            unscored += 1
        elif is_wanted:
            counts.tokenised += 1
            try:
                question = metric.question(row)
                for model in models:
                    model.encode(Question(with_system(question.row, system)))
                questions.append(question)
            except UnusableRowError as error:
                counts.drop(str(error), row.where)
    if not questions:
        raise InputError(
            f"{source.name} has no row to score: {'; '.join(counts.lines())}. Give prompts with their answers; "
            "--columns answer=NAME names the answers' column."
        )
    counts.check("--data", settings.max_unusable)
    metric.labels = [*trained_labels, *labels]

    if not settings.metric:
        free_text = "The answers are free text, which few replies equal, so `exact` says little. Give a --metric."
        report.notes.append(f"The metric `{suited}` was chosen from the rows." if suited else free_text)
    if unscored:
        report.notes.append(
            f"Only the first {len(questions):,} rows are scored. --eval-rows adds the other {unscored:,}."
        )
    if not settings.split_from:
        _note_training_rows(settings.model, set(content_ids(source.digests())), report)
    return metric, questions


def _note_training_rows(model: str, data: set[str], report: Report) -> None:
    with suppress(InputError):  # a run of a newer release
        for run in runs_behind(model):
            if data.intersection(run.record.inputs.get("data", ())):
                report.notes.append(
                    f"{run.folder} trained on these rows, so they flatter the model. "
                    f"Add --split-from {run.folder} to score only those that it held out."
                )
                return
