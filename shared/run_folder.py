"""Deciding what to do with `--out`: start, resume, repeat a finished run's verdict, or refuse."""

import fcntl
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from shared import console
from shared.data import built_in
from shared.errors import EXIT_CHECK, InputError, JobError, OutsideError
from shared.files import read_json_or_empty, remove, sha256, write_text
from shared.migrations import open_stored_run
from shared.run_identity import RunSpec
from shared.run_record import RECORD, StoredRun
from shared.settings import JobSettings

_LOCK = ".lock"
_CONTENTS = ("report.json", "report.html", "metrics.jsonl", "settings.yaml", "checkpoint", built_in.FOLDER)
_IGNORED = (_LOCK, f"{RECORD}.partial", "lost+found")


class AlreadyFinishedError(JobError):
    """Not a fault: `--out` holds this very run, finished. The job ends as that run did."""

    def __init__(self, folder: Path, status: str) -> None:
        super().__init__(f"{folder} holds this run already, and it {status}. See {folder / 'report.html'}.")
        self.exit_code = 0 if status == "passed" else EXIT_CHECK


@contextmanager
def claim(spec: RunSpec[Any], outputs: Collection[str]) -> Iterator[Path]:
    """Yield the run's folder, locked and ready to be written."""
    settings, record = spec.settings, spec.record(outputs)
    folder = Path(settings.out).expanduser() if settings.out else spec.resumes or _new_folder(spec.job)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / RECORD).exists() and any(path.name not in _IGNORED for path in folder.iterdir()):
                raise InputError(f"--out {folder} holds files that are not a Strop run. Name a new or empty folder.")
            lock = stack.enter_context((folder / _LOCK).open("w"))
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise InputError(f"Cannot use {folder}: {error.strerror}. Give --out a folder you can write to.") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OutsideError(f"Another process is running in {folder}. Wait for it, or change --out.") from error
        if stored := open_stored_run(folder):
            _settle(stored, spec)
        else:
            record.write(folder)  # from here on, the folder counts as a run
        if not settings.dry_run:
            spec.built_in.save(folder)
        record.write(folder)  # last, because it ends a migration
        write_text(folder / "settings.yaml", yaml.safe_dump(record.settings, sort_keys=False, allow_unicode=True))
        # A run that reads from `latest` moves it only at its end, so that the same command can resume.
        latest = (folder.parent / "latest").resolve()
        reads_latest = any(Path(name).resolve().is_relative_to(latest) for name in spec.digests_by_path())
        if not settings.out and not reads_latest:
            _link_latest(folder)
        yield folder
        if not settings.out:
            _link_latest(folder)


def _settle(stored: StoredRun, spec: RunSpec[Any]) -> None:
    folder, settings = stored.folder, spec.settings
    if settings.dry_run and not stored.record.dry_run:
        raise InputError(f"--out {folder} holds a run, which --dry-run leaves alone. Name another folder, or none.")
    report = read_json_or_empty(folder / "report.json")
    differences = spec.differences(stored, spec.free_to_change(folder))
    # A replaced pod still has --overwrite among its arguments, and must not lose its own checkpoints to it.
    if stored.record.dry_run or (settings.overwrite and (report or differences)):
        _clear(folder, stored.record.outputs, spec.digests_by_path())
        return
    if differences:
        raise InputError(
            f"--out {folder} holds another run: {'; '.join(differences)}. Name another folder, or add --overwrite."
        )
    # A failed run gets another try when a setting that may mend it has changed.
    if not report or (not spec.is_closed(folder) and spec.differences(stored, JobSettings.FREE_TO_CHANGE)):
        stored.migrate()
        remove(folder / "report.json")
        console.say(f"Resuming {folder}")
        return
    for name, digest in report["outputs"].items():
        if not (folder / name).exists() or sha256(folder / name) != digest:
            raise InputError(f"{folder / name} is gone or changed since its run. Add --overwrite to make it again.")
    raise AlreadyFinishedError(folder, report["status"])


def _clear(folder: Path, outputs: Collection[str], inputs: Collection[str]) -> None:
    """Remove what the run made, and nothing that its owner put beside it."""
    doomed = [folder.resolve() / Path(name).name for name in (*_CONTENTS, *outputs)]
    for name in inputs:
        if any(Path(name).resolve().is_relative_to(path) for path in doomed):
            raise InputError(f"--overwrite would delete {name}, which this run reads. Name another --out.")
    for path in doomed:
        remove(path)


def _new_folder(job: str) -> Path:
    parent = Path("runs", job)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (stamp if attempt == 1 else f"{stamp}-{attempt}" for attempt in range(1, 1000))
    return next(parent / name for name in names if not (parent / name).exists())


def _link_latest(folder: Path) -> None:
    link = folder.with_name("latest")
    with suppress(OSError):  # some volumes have no symbolic links
        if link.is_symlink():
            link.unlink()
        link.symlink_to(folder.name)
