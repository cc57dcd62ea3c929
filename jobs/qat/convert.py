"""`--convert`: write the student in another ternary format. It opens no model and no data."""

from pathlib import Path

from jobs.qat import runtime, verify, verify_runtime
from jobs.qat.gguf import container
from jobs.qat.gguf.conversion import choose_format, converted_specs, write_converted
from jobs.qat.gguf.rotation import read_rotation
from jobs.qat.settings import CANDIDATE, OUTPUT, QatSettings
from shared.errors import InputError
from shared.files import CARD
from shared.run.identity import find_run, path_digests
from shared.run.report import Report
from shared.run.run import finish_dry_run, open_run


def convert(given: QatSettings) -> int:
    spec = find_run("qat", given, {"student": path_digests})
    settings = spec.settings
    student = container.read(Path(str(settings.student)).expanduser().resolve())
    read_rotation(student)  # refuses an invalid one
    kind = choose_format(settings.format, student)
    specs = converted_specs(student, kind)
    ternary = [name for name, each in specs.items() if each.type.ternary]
    if not ternary:
        raise InputError(f"{student.path} has no ternary tensor. Leave out --convert to train some layers.")
    for name in ternary:
        if specs[name].type != kind:
            raise InputError(
                f"{name} has a scale for every {student.tensors[name].type.group} weights, which {kind.name} cannot "
                f"hold with one for every {kind.group}. Use --format q2_0, or retrain without --convert."
            )
    report = Report(verify.size_metrics(specs.values()), subject=f"Converting {settings.student} to {kind.name}")
    report.add_figure("size", "bits_per_weight", "bits a weight")
    report.notes.append(runtime.compatibility(specs, student.metadata))
    if settings.dry_run:
        report.notes.insert(0, f"Would write {len(ternary)} ternary tensors as {kind.name}.")
        return finish_dry_run(spec, "CPU", report)

    with open_run(spec, "CPU", [OUTPUT, CARD]) as run, runtime.llama_cpp_for(settings) as wait_for_llama_cpp:
        candidate = run.checkpoint / CANDIDATE
        write_converted(student, kind, candidate)
        result = container.read(candidate)
        report.checks.append(verify.check_untouched(result, student, trained=()))
        report.checks.append(verify_runtime.check_loads(wait_for_llama_cpp(), result, run.cache))
        return run.finish(report, {OUTPUT: candidate})
