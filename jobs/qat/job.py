"""Quantise a model into a GGUF file, and check that file as it lies on disk."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from jobs.qat import runtime, verify, verify_answers, verify_runtime, verify_tokenizer
from jobs.qat.batches import make_batches
from jobs.qat.convert import convert
from jobs.qat.data import Splits, add_answers, broadcast_splits, encoder_of, read_data
from jobs.qat.estimate import estimate
from jobs.qat.gguf import container
from jobs.qat.gguf.container import Gguf, value
from jobs.qat.modelfile import modelfile
from jobs.qat.models import Student, Teacher
from jobs.qat.plan import Plan, make_plan
from jobs.qat.settings import CANDIDATE, MODELFILE, OUTPUT, QatSettings
from jobs.qat.start import write_start
from jobs.qat.stock import Stock, total_bytes
from jobs.qat.training.blocks import train_blocks, train_tables
from jobs.qat.training.end_to_end import train_end_to_end
from jobs.qat.training.sensitivity import measure_teacher
from jobs.qat.training.setup import Training
from jobs.qat.verify_student import TEACHER_SAMPLE, check_same_weights, sample_weights
from shared.data.sources import data_digests
from shared.evaluation.commands import next_commands
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.in_torch import in_memory
from shared.files import CARD, write_text
from shared.job import Job, start_job
from shared.logs import logger
from shared.model.devices import free_memory
from shared.model.stock import check_against_stock
from shared.model.weights import open_weights
from shared.run.identity import path_digests
from shared.run.lineage import prompting_of
from shared.run.report import Report
from shared.run.run import Run
from shared.training.distributed import get_rank, is_main_rank, leave_ranks, on_main_rank, world_size

_SMOKE_DEPTH = 9  # so that the default layers exist


def run(given: QatSettings) -> int:
    if given.convert:
        return convert(given)
    inputs = {"other_data": partial(data_digests, held_out=True)} if given.other_rows else {}
    with start_job("qat", given, inputs | {"student": path_digests}, num_hidden_layers=_SMOKE_DEPTH) as job:
        if not (given.is_ternary or given.smoke or on_main_rank(lambda: bool(job.spec.resumes))):
            sizes = given.sized_for(job.compute.device.type == "cuda" or given.for_gpu)
            left_out = {name: size for name, size in sizes.items() if name in job.spec.defaults}
            job.spec.settings = job.settings.model_copy(update=left_out)
        settings, source = job.settings, job.source

        # Bad input is refused before the run folder is touched. Only the main rank reads the data.
        plan = make_plan(settings, source, job.spec.built_in.value("rotate", False))
        logger.info(f"{_describe(settings, plan, source.name)}, on {settings.ranks} x {job.compute}")
        if is_main_rank():
            own_splits, to_score = read_data(job)
            unloaded = in_memory(None, source.config, encoder_of(job), [])
            accuracy = HeldOutAccuracy(settings, to_score, unloaded, job.compute)
        splits = broadcast_splits(lambda: own_splits)
        if source.check_weights(settings.dry_run):  # always true in a real run
            plan, teacher = _open_teacher(job, plan, splits)
        if settings.dry_run:
            return job.finish(estimate(settings, source, plan, splits, job.compute))
        run = job.open_run([OUTPUT, CARD] if plan.ternary else [OUTPUT, CARD, MODELFILE])

        # A ternary run needs llama.cpp only at its end. Any other starts from ggml's scales.
        llama_cpp = cache(job.stack.enter_context(runtime.llama_cpp_for(settings))) if is_main_rank() else lambda: ""
        stock = Stock(llama_cpp, teacher, plan.layout, run.cache)
        on_main_rank(lambda: _require_expressible(job, plan, stock, splits))

        # Every rank answers, measures and trains. What an earlier attempt finished is loaded from its checkpoints.
        splits = add_answers(splits, teacher, source.stop_ids, settings, run.checkpoint, run.cache)
        training = _prepare_training(settings, plan, teacher, splits, run)
        stock.statistics = measure_teacher(training)
        start = container.read(Path(on_main_rank(lambda: str(_write_start(job, plan, teacher, stock)))))
        plan = training.plan = plan if plan.ternary else plan.with_specs(start.specs)
        if plan.budget and job.compute.device.type == "cuda" and is_main_rank():
            stock.start_neighbours(total_bytes(plan.specs), job.stack)
        student = training.student = Student(start, source.config, plan.layout, job.compute)
        for stage in (partial(train_tables, statistics=stock.statistics), train_blocks, train_end_to_end):
            free_memory()
            stage(training)
        del training
        if not leave_ranks():
            return 0

        # The main rank writes the result, and checks it as read back from disk.
        teacher.release_head()
        report, candidate = Report(splits.metrics()), run.checkpoint / CANDIDATE
        if plan.refines_only:
            student = verify.choose_student(report, job, plan, teacher.exact(), student, splits.validation, run.cache)
        student.write(candidate)
        result = container.read(candidate)
        report.checks.append(verify.check_written(result, student))
        del student  # the checks need its room on the GPU
        _verify(report, job, run, plan, stock, start, result, splits)
        verify_answers.add_answers_of_file(report, job, plan, stock, result, splits.held_out, accuracy)
        verify.add_figures(report)
        outputs, for_ollama = {OUTPUT: candidate}, ""
        system = job.spec.built_in.values.get("system") or settings.system or prompting_of(settings.model).system
        if not plan.ternary:
            outputs[MODELFILE] = run.checkpoint / MODELFILE
            for_ollama = modelfile(result, source.tokenizer, settings.template_kwargs, system)
            write_text(outputs[MODELFILE], for_ollama)
        if report.passed:
            folder, switches = run.final_folder, settings.template_kwargs
            if source.tokenizer is None:
                report.notes.append("The model has no tokenizer, so the file takes token ids only.")
            else:
                report.commands = next_commands(folder, settings, bool(accuracy.questions), *outputs, CARD)
                report.commands |= runtime.commands(folder, result, source.name, switches, system, for_ollama)
        return job.finish(report, outputs)


def _describe(settings: QatSettings, plan: Plan, name: str) -> str:
    if not plan.ternary:
        return f"{name} {f'in {plan.budget:,} bytes' if plan.budget else f'as {str(settings.format).upper()}'}"
    origin = f"{plan.student.path}, taught by {name}" if plan.student else name
    rotation = f"rotated in blocks of {plan.rotation.block}" if plan.rotation else "not rotated"
    return f"Layers {settings.layers} of {origin}: {plan.ternary.name}, {rotation}"


def _open_teacher(job: Job[QatSettings], plan: Plan, splits: Splits) -> tuple[Plan, Teacher]:
    """Map the weights, and refuse them unless they compute what stock transformers does and are the student's."""
    settings, source, says_tied = job.settings, job.source, job.source.config.tie_word_embeddings
    weights = open_weights(source)
    if source.config.tie_word_embeddings != says_tied:  # only the weights tell
        plan = make_plan(settings, source, job.spec.built_in.value("rotate", False))
    teacher = Teacher(source, weights, plan.layout, job.compute)
    if is_main_rank():
        rows, exact = (example.ids for example in splits.held_out), teacher.exact()
        check_against_stock(source, settings.trust_remote_code, rows, exact.activations, exact.compute)
    if plan.student and not job.spec.resumes and is_main_rank():
        check_same_weights(Student(plan.student, source.config, plan.layout, job.compute), teacher, source.name)
    if plan.ternary and not plan.student:
        plan = replace(plan, metadata=plan.metadata | {TEACHER_SAMPLE: value(sample_weights(teacher))})
    return plan, teacher


def _require_expressible(job: Job[QatSettings], plan: Plan, stock: Stock, splits: Splits) -> None:
    """Ask llama.cpp before any training, unless a ternary run would have to wait for it to be compiled."""
    if not plan.ternary or runtime.is_compiled():
        verify_tokenizer.require_tokenizer(stock.llama_cpp(), plan, job.source, job.settings.template_kwargs)
    if not plan.ternary:
        verify_runtime.require_runs(stock, job.source, splits.held_out[0].ids)


def _prepare_training(settings: QatSettings, plan: Plan, teacher: Teacher, splits: Splits, run: Run) -> Training:
    rank, ranks, examples = get_rank(), world_size(), splits.train + splits.built_in
    batches = make_batches(examples, settings.batch_tokens, settings.seed, rank, ranks)
    validation = make_batches(splits.validation, settings.batch_tokens, rank=rank, ranks=ranks)
    rows = len(examples) / len(batches)
    if rows < ranks:
        logger.warning(f"A step has about {rows:.0f} rows for {ranks} ranks, so some idle. Raise --batch-tokens.")
    return Training(settings, plan, teacher, batches, validation, run)


def _write_start(job: Job[QatSettings], plan: Plan, teacher: Teacher, stock: Stock) -> Path:
    """The file that training starts from: it has the output's layout, and plainly rounded values."""
    path = stock.cache / "start.gguf"
    if plan.student and plan.keeps_layout:
        return plan.student.path
    if plan.student:
        write_start(plan, Student(plan.student, job.source.config, plan.layout, job.compute), path)
    elif plan.ternary:
        write_start(plan, teacher, path)
    else:
        stock.write_start(plan, job.settings.format, path)
    return path


def _verify(
    report: Report, job: Job[QatSettings], run: Run, plan: Plan, stock: Stock, start: Gguf, result: Gguf, splits: Splits
) -> None:
    settings, teacher, python = job.settings, stock.teacher.exact(), stock.llama_cpp()
    files = {"before": start, "after": result}
    if plan.student and not plan.refines_only:
        files["student"] = plan.student
    is_stock_format = not plan.ternary and not plan.budget
    rivals = {} if is_stock_format or isinstance(python, str) else stock.neighbours(total_bytes(plan.specs))
    free_memory()
    scores = verify.score_files(report, job, plan, teacher, files | rivals, splits, run.cache)
    if is_stock_format:
        verify.compare_with_stock(report, plan, {str(settings.format): (start, scores["before"])})
    elif rivals:
        verify.compare_with_stock(report, plan, {name: (file, scores[name]) for name, file in rivals.items()})
    free_memory()
    student = verify.open_in_fp32(job, plan, result)
    report.checks += verify.check_result(student, plan, scores, settings.max_kl)
    verify_runtime.check_runtime(report, python, student, teacher, splits.held_out, run.cache)
    report.checks += verify_tokenizer.check_tokenizer(
        python, result.metadata, plan, job.source, settings.template_kwargs
    )
    del student
    if not plan.ternary:
        verify.add_types(report, plan)
    verify.add_curves_and_notes(report, run, plan, scores, settings.training_tokens())
