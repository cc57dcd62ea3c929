"""Checking the written file, and filling the report."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from jobs.qat.batches import make_batches
from jobs.qat.data import Splits, read_domains
from jobs.qat.gguf import codecs, merged, rotation
from jobs.qat.gguf.container import Gguf, Packed, Spec
from jobs.qat.models import Student, Teacher
from jobs.qat.plan import Plan, has_code_3
from jobs.qat.runtime import compatibility
from jobs.qat.scores import Scores, evaluate
from jobs.qat.settings import MAX_KL, QatSettings
from jobs.qat.stock import interpolate, total_bytes
from jobs.qat.training.best import noise_margin
from shared.data.examples import Example
from shared.job import Job
from shared.run.plots import Plot
from shared.run.report import Check, Report, Table, human_bytes
from shared.run.run import Run

_LARGEST_VALUE = 10_000  # fp16 kernels overflow not far above
_MOST_BITS_TO_BEAT = 8  # from there on, both KLs are mostly the rounding of the computation


def open_in_fp32(job: Job[QatSettings], plan: Plan, file: Gguf) -> Student:
    return Student(file, job.source.config, plan.layout, job.compute.exact())


def choose_student(
    report: Report,
    job: Job[QatSettings],
    plan: Plan,
    teacher: Teacher,
    trained: Student,
    rows: list[Example],
    scratch: Path,
) -> Student:
    """Return the refined student if it gains on the validation rows by more than their noise, else the given one."""
    trained.release_head()
    students = {name: open_in_fp32(job, plan, trained.file) for name in ("given", "refined")}
    students["refined"].update({name: packed.data for name, packed in trained.tensors.items()})
    batches = make_batches(rows, job.settings.batch_tokens)
    scores = evaluate(teacher, students, {"": batches}, scratch, "Validating")[""]
    given, refined = (each.metrics(job.settings.distance_layers, job.settings.alpha) for each in scores.values())
    if refined["kl"] < (1 - noise_margin(batches)) * given["kl"] and refined["objective"] <= given["objective"]:
        return trained
    report.metrics["kl_rejected"] = refined["kl"]
    return students["given"]


def score_files(
    report: Report,
    job: Job[QatSettings],
    plan: Plan,
    teacher: Teacher,
    files: dict[str, Gguf],
    splits: Splits,
    scratch: Path,
) -> dict[str, Scores]:
    """Return the held-out scores of all files, and report those `before` and `after` training and the `student`'s."""
    settings = job.settings
    students = {name: open_in_fp32(job, plan, file) for name, file in files.items()}
    held_out = {"": make_batches(splits.held_out, settings.batch_tokens)}
    scores = evaluate(teacher, students, held_out, scratch, "Evaluating")[""]
    own = {name: each for name, each in students.items() if name in ("before", "after", "student")}
    for name in own:
        metrics = scores[name].metrics(settings.distance_layers, settings.alpha)
        report.metrics |= {f"{key}_{name}": value for key, value in metrics.items()}
    if splits.other:
        other = {"": make_batches(splits.other, settings.batch_tokens)}
        others = evaluate(teacher, own, other, scratch, "Evaluating the other domain")[""]
        report.metrics |= {f"kl_other_{name}": each.kl for name, each in others.items()}
    domains = {name: make_batches(rows, settings.batch_tokens) for name, rows in read_domains(job).items()}
    if domains:
        by_domain = evaluate(teacher, {"after": own["after"]}, domains, scratch, "Evaluating each domain")
        figures = {name: each["after"].figures() for name, each in by_domain.items()}
        report.metrics["domains"] = figures
        columns = ["domain", "KL", "99th percentile", "top token agrees"]
        report.tables.append(Table("KL by domain", columns, [[name, *each.values()] for name, each in figures.items()]))
        report.notes.append("KL by domain: " + ", ".join(f"{name} {each['kl']:.3g}" for name, each in figures.items()))
    report.metrics["held_out_tokens"] = sum(example.trained_tokens for example in splits.held_out)
    report.metrics |= size_metrics(files["after"].specs.values()) | {"file_bytes": files["after"].path.stat().st_size}
    distances = {name: [(float(at), y) for at, y in enumerate(each.distances)] for name, each in scores.items()}
    report.plots.append(Plot("Held-out distance from the teacher's states", "layer", "relative", distances))
    _count_changed_codes(report, own["before"], own["after"], plan)
    return scores


def compare_with_stock(report: Report, plan: Plan, stock: dict[str, tuple[Gguf, Scores]]) -> None:
    """Report llama-quantize's KL at the result's size, and check an ordinary file against it. Reads `file_bytes`."""
    size, kl = report.metrics["file_bytes"], report.metrics["kl_after"]
    header = size - total_bytes(plan.specs)
    points = {name.upper(): (header + total_bytes(file.specs), scores.kl) for name, (file, scores) in stock.items()}
    report.metrics["kl_stock"] = kl_stock = interpolate(list(points.values()), size)
    report.metrics["stock"] = {name: {"file_bytes": point[0], "kl": point[1]} for name, point in points.items()}
    listed = " and ".join(f"{name} has {point[1]:.3g} at {human_bytes(point[0])}" for name, point in points.items())
    report.notes.append(f"This file has a KL of {kl:.3g} at {human_bytes(size)}. From llama-quantize, {listed}.")
    series = {"llama-quantize": list(points.values()), "this file": [(size, kl)]}
    in_megabytes = {name: [(x / 1e6, y) for x, y in each] for name, each in series.items()}
    report.plots.append(Plot("Held-out KL beside llama-quantize with an importance matrix", "MB", "KL", in_megabytes))
    if plan.ternary or report.metrics["bits_per_weight"] >= _MOST_BITS_TO_BEAT:
        return
    if kl > kl_stock and size < min(points.values())[0]:
        report.checks.append(Check("beats_stock", "skipped", "llama-quantize writes no file this small"))
    else:
        report.checks.append(Check.at_most("beats_stock", kl, kl_stock, "held-out KL, against llama-quantize's"))


def size_metrics(specs: Collection[Spec]) -> dict[str, float]:
    weights = sum(math.prod(shape) for _, shape in specs)
    size = sum(kind.size(shape) for kind, shape in specs)
    ternary = sum(math.prod(shape) for kind, shape in specs if kind.ternary)
    return {"bits_per_weight": 8 * size / weights, "ternary_share": ternary / weights, "tensor_bytes": size}


def _row_chunks(*tensors: Packed) -> Iterator[list[Packed]]:
    """The same rows of each tensor, few enough at a time to decode."""
    for rows in codecs.row_chunks(tensors[0].shape):
        yield [packed.rows(rows) for packed in tensors]


def _count_changed_codes(report: Report, start: Student, result: Student, plan: Plan) -> None:
    changed, weights = Counter[int](), Counter[int]()
    for name, slot in result.slots.items():
        if slot.role == "matrix" and slot.layer is not None and name in plan.trained:
            weights[slot.layer] += math.prod(slot.shape)
            for old, new in _row_chunks(start.tensors[name], result.tensors[name]):
                changed[slot.layer] += int((codecs.unpack(old).codes != codecs.unpack(new).codes).sum())
    report.metrics["codes_changed"] = changed.total()
    report.metrics["codes_changed_share"] = changed.total() / max(1, weights.total())
    points = [(float(layer), 100 * changed[layer] / count) for layer, count in weights.items()]
    report.plots.append(Plot("Codes changed from the starting file", "layer", "%", {"codes": points}))


def add_types(report: Report, plan: Plan) -> None:
    """Show the type of each matrix and table."""
    slots = [slot for slot in plan.layout.slots.values() if slot.role in ("matrix", "table")]
    kinds = {slot.name: plan.specs[slot.name].type for slot in slots}
    series: dict[str, list[tuple[float, float]]] = {}
    for slot in slots:
        kind, is_head = kinds[slot.name], slot.name == rotation.HEAD
        at = max(each.layer or 0 for each in slots) + 1 if is_head else -1 if slot.layer is None else slot.layer
        series.setdefault(slot.name.split(".")[-2], []).append((at, 8 * kind.block_bytes / kind.group))
    report.plots.append(Plot("The type of each tensor", "layer", "bits a weight", series))
    report.metrics["types"] = dict(Counter(kind.name for kind in kinds.values()).most_common())
    report.tables.append(Table("Types", ["tensor", "type"], [[name, kind.name] for name, kind in kinds.items()]))


def _none_of(name: str, faulty: list[str], detail: str) -> Check:
    return Check.at_most(name, len(faulty), 0, detail + (f"; the first is {faulty[0]}" if faulty else ""))


def check_written(file: Gguf, trained: Student) -> Check:
    stored = merged.split(file.tensors, trained.slots)
    faulty = [name for name, packed in trained.tensors.items() if not torch.equal(packed.data.cpu(), stored[name].data)]
    return _none_of("written", faulty, "tensors on disk that differ from the trained ones")


def check_result(result: Student, plan: Plan, scores: dict[str, Scores], max_kl: float | None) -> list[Check]:
    """The checks that need no llama.cpp. `max_kl` is None in a stored run that had no such limit."""
    kl, baseline = scores["after"].kl, "the student's" if plan.refines_only else "that of plain rounding"
    faulty = [name for name in sorted(plan.trained) if not _has_valid_values(result.tensors[name])]
    checks = [
        _none_of("values", faulty, f"trained tensors with a code 3, a NaN or a value beyond {_LARGEST_VALUE:,}"),
        Check.at_most("kl", kl, scores["before"].kl, f"held-out KL, against {baseline}"),
        Check.at_most("max_kl", kl, MAX_KL if max_kl is None else max_kl, "held-out KL, against --max-kl"),
    ]
    if "student" in scores and plan.was_ternary:
        checks.append(Check.at_most("kl_student", kl, scores["student"].kl, "held-out KL, against the student's"))
    if plan.budget:
        checks.append(Check.at_most("size", result.file.path.stat().st_size, plan.budget, "bytes of the file"))
    if plan.student:
        checks.append(check_untouched(result.file, plan.student, plan.trained))
    return checks


def _has_valid_values(packed: Packed) -> bool:
    if packed.type.ternary and has_code_3(packed):
        return False
    return all(codecs.decode(chunk).abs().max() <= _LARGEST_VALUE for [chunk] in _row_chunks(packed))


def check_untouched(result: Gguf, student: Gguf, trained: Collection[str]) -> Check:
    """Check that untrained tensors keep their values, and that no metadata changes but what follows from new types."""

    def same(new: Packed, old: Packed) -> bool:
        if new.shape != old.shape or new.type == old.type:
            return new.shape == old.shape and torch.equal(new.data, old.data)
        return all(torch.equal(codecs.decode(a), codecs.decode(b)) for a, b in _row_chunks(new, old))

    def entries(file: Gguf, retyped: bool) -> list[tuple[str, bytes]]:
        follows_types = ("general.file_type", rotation.PREFIX) if retyped else ()
        return [(key, item.raw) for key, item in file.metadata.items() if not key.startswith(follows_types)]

    if list(result.tensors) != list(student.tensors):
        faulty = ["the tensor list"]
    else:
        retyped = any(result.tensors[name].type != packed.type for name, packed in student.tensors.items())
        faulty = [] if entries(result, retyped) == entries(student, retyped) else ["the metadata"]
        for name, packed in student.tensors.items():
            if merged.parts_of(name)[0] not in trained and not same(result.tensors[name], packed):
                faulty.append(name)
    return _none_of("untouched", faulty, "untrained tensors or metadata that differ from the student's")


def add_curves_and_notes(report: Report, run: Run, plan: Plan, scores: dict[str, Scores], wanted_tokens: int) -> None:
    stages = {name: run.curve("block", name) for name in ("start", "adjusted", "initialised", "trained")}
    report.plots.append(Plot("Validation loss of each trained layer", "layer", "loss", stages))
    if run.spec.settings.steps:
        curves = {"training": run.curve("end_to_end", "loss"), "validation": run.curve("validation", "loss")}
        report.plots.append(Plot("End-to-end objective", "step", "KL + alpha x distance", curves))
    if plan.refines_only and scores["after"] == scores["before"]:
        report.notes.append("Training did not beat the student, so its values are kept. More data may help.")
    if scores["after"].kl > MAX_KL:
        report.notes.append(f"A KL above {MAX_KL:g} means poor text. Give it more tokens, or more bytes.")
    report.notes.append(compatibility(plan.specs, plan.metadata))
    tokens = report.metrics["training_tokens"]
    if tokens < wanted_tokens and plan.layers:
        report.notes.append(f"The data has {tokens:,} of the {wanted_tokens:,} training tokens asked for.")


def add_figures(report: Report) -> None:
    references = {"llama-quantize": "kl_stock", "untrained": "kl_before", "the student": "kl_student"}
    report.add_figure("held-out KL", "kl_after", "nats a token", references)
    report.add_figure("KL in llama.cpp", "kl_llama_cpp", "nats a token", detail="on the first held-out tokens")
    report.add_figure("KL, 99th percentile", "kl_p99_after", "nats", {"untrained": "kl_p99_before"})
    report.add_figure("KL on other text", "kl_other_after", "nats a token", {"untrained": "kl_other_before"})
    report.add_figure("top token as the teacher's", "agreement_after", "%", {"untrained": "agreement_before"})
    report.add_figure("file", "file_bytes", "bytes", detail=f"{report.metrics['bits_per_weight']:.2f} bits a weight")
