"""Distil a model into a ternary GGUF file, and check that file as it lies on disk."""

from jobs.qat import checks, runtime
from jobs.qat.batches import States, first_tokens, make_batches
from jobs.qat.convert import convert
from jobs.qat.estimate import estimate
from jobs.qat.examples import Data, Splits, choose_examples, with_answers
from jobs.qat.gguf import container
from jobs.qat.plan import Plan, make_plan
from jobs.qat.results import Judge
from jobs.qat.settings import OUTPUT, QatSettings
from jobs.qat.start import write_start
from jobs.qat.student import Student
from jobs.qat.teacher import Teacher
from jobs.qat.training.blocks import train_blocks
from jobs.qat.training.end_to_end import train_end_to_end
from jobs.qat.training.initialise import round_head
from jobs.qat.training.setup import Training
from shared import console
from shared.data.row import Tally
from shared.device import Compute, choose_compute
from shared.files import human_bytes, sha256
from shared.models import ModelSource, model_for
from shared.report import Report
from shared.run import Run, finish_dry_run, open_run

_SMOKE_DEPTH = 9  # so that the default layers exist


def run(settings: QatSettings) -> int:
    if settings.convert:
        return convert(settings)
    compute = choose_compute(settings.device, settings.dtype)
    with model_for(settings, num_hidden_layers=_SMOKE_DEPTH) as source:
        return _distil(settings, source, compute)


def _distil(settings: QatSettings, source: ModelSource, compute: Compute) -> int:
    # Whatever can be refused is refused before the run folder is touched.
    plan = make_plan(settings, source)
    student_hash = sha256(plan.student.path) if plan.student else ""
    # A refinement draws other rows than the run that made its student.
    data = choose_examples(settings, source, order=f"{settings.seed}{student_hash}")
    _describe(settings, source, plan, data, compute)
    if settings.dry_run:
        if source.has_weights_to_check():
            Teacher(source, compute)
        report = _with_rows(_forecast(settings, source, plan, compute), data.tallies, data.splits)
        return finish_dry_run("qat", settings, data.fingerprint, str(compute), report)
    teacher = Teacher(source, compute)
    inputs = source.fingerprint() | data.fingerprint | ({str(plan.student.path): student_hash} if plan.student else {})

    with open_run("qat", settings, inputs, str(compute), [OUTPUT]) as run:
        splits = with_answers(data.splits, teacher, source.stop_ids, settings, run)
        start, candidate = run.cache / "start.gguf", run.checkpoint / "candidate.gguf"
        if plan.keeps_layout and plan.student:
            start = plan.student.path
        else:
            write_start(plan, Student(plan.student, source.config, compute) if plan.student else teacher, start)
        student = Student(container.read(start), source.config, compute)
        _train(settings, plan, teacher, student, splits, run)
        student.write(candidate)
        written = checks.check_written(container.read(candidate), student)
        del student  # the judge reads its own from disk
        teacher.release_head()
        report = Judge(settings, source, plan, splits, compute, run).judge(start, candidate, written)
        return run.finish(_with_rows(report, data.tallies, splits), {OUTPUT: candidate})


def _train(settings: QatSettings, plan: Plan, teacher: Teacher, student: Student, splits: Splits, run: Run) -> None:
    batches = make_batches(splits.train, settings.batch_tokens, settings.seed)
    validation = make_batches(splits.validation, settings.batch_tokens)
    if student.head_slot.name in plan.fresh:
        # First, because a tied head is also the embedding that every layer builds on.
        states = States(teacher, first_tokens(batches, settings.sensitivity_tokens), run.cache)
        student.update({student.head_slot.name: round_head(student, teacher, states.advance_to(teacher.depth))})
    training = Training(settings, plan, teacher, student, batches, validation, run)
    train_blocks(training)
    train_end_to_end(training)


def _describe(settings: QatSettings, source: ModelSource, plan: Plan, data: Data, compute: Compute) -> None:
    for name, tally in data.tallies.items():
        tally.warn(name)
    splits, origin = data.splits, f"{plan.student.path}, taught by {source.name}" if plan.student else source.name
    rotation = f"rotated in blocks of {plan.rotation.block}" if plan.rotation else "not rotated"
    console.say(f"Layers {settings.layers} of {origin}: {plan.format.name}, {rotation}, on {compute}")
    console.say(
        f"Up to {len(splits.train)} training, {len(splits.validation)} validation and {len(splits.held_out)} held-out "
        f"examples from {settings.data or 'the built-in sample'}"
    )


def _forecast(settings: QatSettings, source: ModelSource, plan: Plan, compute: Compute) -> Report:
    needs, sizes = estimate(settings, source, plan, compute), checks.size_metrics(plan.specs.values())
    notes = [
        f"Would train {len(plan.layers)} layers on up to {settings.block_tokens:,} tokens each, take {settings.steps} "
        f"end-to-end steps, and write a file of {human_bytes(sizes['tensor_bytes'])}.",
        f"That needs about {human_bytes(needs['memory_bytes'])} of memory on the device, mapped files aside, and "
        f"{human_bytes(needs['disk_bytes'])} of disk in the run folder.",
        runtime.compatibility(plan.specs, plan.metadata),
    ]
    return Report({**needs, **sizes}, notes=notes, headline=("bits_per_weight",))


def _with_rows(report: Report, tallies: dict[str, Tally], splits: Splits) -> Report:
    report.add_rows(tallies)
    report.metrics["training_examples"] = len(splits.train)
    report.metrics["training_tokens"] = sum(len(example.ids) for example in splits.train)
    return report
