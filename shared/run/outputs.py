"""Which files in a run folder are the run's own. It replaces and removes those, and no others."""

from collections.abc import Collection
from pathlib import Path

from shared.errors import InputError, defer_signals
from shared.files import remove
from shared.run import built_in
from shared.run.migrations import open_stored_run
from shared.run.record import ANY_FILE, RECORD, StoredRun, files_within

REPLACEMENT = "replacement"  # where --overwrite keeps the new run until it has passed
_PASSED_REPLACEMENT = ".replacing"
_REPORTS = ("report.json", "report.html", "metrics.jsonl", "settings.yaml")
WORKING_FOLDERS = ("checkpoint", built_in.FOLDER)


def own_names(stored: StoredRun) -> list[str]:
    """The names that the run has written. report.json comes first, so a half-removed run looks unfinished."""
    names = [*_REPORTS, *(() if stored.record.dry_run else WORKING_FOLDERS), *stored.record.written]
    return [Path(name).name for name in names]


def check_owned(stored: StoredRun, names: Collection[str]) -> None:
    """Refuse if any of these paths, or a file within it, is one that the run did not write."""
    for name in names:
        path = stored.folder / name
        if name not in own_names(stored):
            foreign = [path] if path.exists() or path.is_symlink() else []
        else:
            foreign = stored.foreign_files(name) if name in stored.record.written else []
        if foreign:
            raise InputError(
                f"This run would replace {foreign[0]}, which Strop did not write. Move it away, or name another --out."
            )


def check_removable(stored: StoredRun, inputs: Collection[str]) -> None:
    check_owned(stored, stored.record.written)
    doomed = [stored.folder.resolve() / name for name in own_names(stored)]
    for name in inputs:
        if any(Path(name).resolve().is_relative_to(path) for path in doomed):
            raise InputError(f"--overwrite would delete {name}, which this run reads. Name another --out.")


def remove_run(stored: StoredRun) -> None:
    """Remove what the run has written, except for its run.json."""
    for name in own_names(stored):
        remove(stored.folder / name)


def _run_in(folder: Path) -> StoredRun:
    stored = open_stored_run(folder)
    assert stored
    return stored


def publish(folder: Path, name: str, candidate: Path) -> Path:
    """Give an output its final name. run.json lists it first, so a kill leaves nothing unaccounted for."""
    stored = _run_in(folder)
    check_owned(stored, [name])
    remove(folder / name)
    stored.record.written[name] = files_within(candidate)
    stored.record.write(folder)
    return candidate.replace(folder / name)


def own_folder(folder: Path, name: str) -> None:
    """Make a folder for other programs to write to. All in it counts as the run's."""
    stored = _run_in(folder)
    check_owned(stored, [name])
    stored.record.written[name] = [ANY_FILE]
    stored.record.write(folder)
    (folder / name).mkdir(exist_ok=True)


def withdraw(folder: Path, name: str, candidate: Path) -> Path:
    """Take an output's final name away again."""
    stored = _run_in(folder)
    (folder / name).replace(candidate)
    del stored.record.written[name]
    stored.record.write(folder)
    return candidate


def replace_run(folder: Path) -> None:
    """Put the replacement, which has passed, in the place of the folder's run."""
    old = _run_in(folder)
    check_owned(old, [*old.record.written, *own_names(_run_in(folder / REPLACEMENT))])
    with defer_signals():
        (folder / REPLACEMENT).replace(folder / _PASSED_REPLACEMENT)
        finish_replacing(folder)


def finish_replacing(folder: Path) -> bool:
    """Complete an exchange that `replace_run` began, and return whether there was one. Safe to repeat."""
    new = folder / _PASSED_REPLACEMENT
    if not new.exists():
        return False
    if (new / RECORD).exists():
        remove_run(_run_in(folder))
        (new / RECORD).replace(folder / RECORD)
    for path in sorted(new.iterdir(), key=lambda path: path.name == "report.json"):
        path.replace(folder / path.name)
    new.rmdir()
    return True
