"""Deciding what to do with `--out`: start, resume, replace, repeat a finished run's verdict, or refuse."""

import errno
import fcntl
import os
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from shared.config.settings import JobSettings
from shared.errors import EXIT_CHECK, InputError, JobError, OutsideError
from shared.files import read_json_or_empty, remove, sha256, write_text
from shared.logs import logger
from shared.run.identity import RunSpec
from shared.run.migrations import open_stored_run
from shared.run.migrations.checkpoints import migrate_checkpoints
from shared.run.outputs import (
    REPLACEMENT,
    WORKING_FOLDERS,
    check_owned,
    check_removable,
    finish_replacing,
    remove_run,
    replace_run,
)
from shared.run.record import RECORD, ROLLBACK, StoredRun, status_of

_LOCK = ".lock"
_IGNORED = (_LOCK, RECORD, f"{RECORD}.partial", "lost+found")
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)


class AlreadyFinishedError(JobError):
    """Not a fault: `--out` holds this very run, finished. The job ends as that run did."""

    def __init__(self, folder: Path, status: str) -> None:
        message = f"{folder} holds this run already, and it {status}. See {folder / 'report.html'}."
        super().__init__(message, 0 if status == "passed" else EXIT_CHECK)


@contextmanager
def claim(spec: RunSpec[Any], outputs: Collection[str]) -> Iterator[tuple[Path, Path]]:
    """Lock the run's folder. Yield the folder to work in, and that in which the run will lie once it has passed."""
    settings = spec.settings
    final = Path(settings.out).expanduser() if settings.out else spec.resumes or _new_folder(spec.job)
    with _locked(final):
        # A command that was killed as it put its own result in place has nothing left to overwrite.
        overwrite = not finish_replacing(final) and settings.overwrite
        folder, stored = final, open_stored_run(final)
        if stored and settings.dry_run and not stored.record.dry_run:
            raise InputError(f"--out {folder} holds a run, which --dry-run leaves alone. Name another folder, or none.")
        if stored and overwrite and _is_other_run(stored, spec):
            _check_replaceable(stored, spec, outputs)
            folder = final / REPLACEMENT
            _make_run_folder(folder)
            stored = open_stored_run(folder)
            logger.info(f"The run in {final} stays until the one in {folder} has passed.")
        record = spec.record(outputs)
        if stored and _resume_or_clear(stored, spec, outputs, is_replacement=folder != final):
            record = replace(record, written=stored.record.written, split=stored.record.split | record.split)
        else:
            record.write(folder)  # from here on, the folder counts as this run's
        if not settings.dry_run:
            spec.built_in.save(folder)
        record.write(folder)  # last, because it ends a migration
        write_text(folder / "settings.yaml", yaml.safe_dump(record.settings, sort_keys=False, allow_unicode=True))
        yield folder, final


def _make_run_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record, is_empty = folder / RECORD, all(path.name in _IGNORED for path in folder.iterdir())
    if not record.exists() and not is_empty:
        raise InputError(f"{folder} holds files that are not a Strop run. Name a new or empty folder as --out.")
    if is_empty and record.exists() and not record.stat().st_size:  # a machine lost power as its run began
        record.unlink()


def _unusable(folder: Path, reason: str | None) -> InputError:
    return InputError(f"Cannot use {folder}: {reason}. Give --out a folder you can write to.")


def check_writable(job: str, settings: JobSettings) -> None:
    """Refuse a run folder that cannot be written, before the model and the data are read."""
    if settings.out or not settings.dry_run:
        folder = Path(settings.out or f"runs/{job}").expanduser()
        existing = next(filter(os.path.lexists, [folder, *folder.absolute().parents]))
        if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
            raise _unusable(folder, f"{existing} is read-only, or no folder of yours")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            _make_run_folder(folder)
            lock = stack.enter_context((folder / _LOCK).open("w"))
        except OSError as error:
            raise error if error.errno in _MAY_PASS else _unusable(folder, error.strerror) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OutsideError(f"Another process is running in {folder}. Wait for it, or change --out.") from error
        yield


def _is_other_run(stored: StoredRun, spec: RunSpec[Any]) -> bool:
    """Whether --overwrite must replace this run. It resumes its own unfinished one, as a replaced pod needs."""
    if stored.record.dry_run:
        return False
    return bool(status_of(stored.folder) or spec.differences(stored, spec.free_to_change(stored.folder)))


def _check_replaceable(stored: StoredRun, spec: RunSpec[Any], outputs: Collection[str]) -> None:
    check_removable(stored, spec.digests_by_path())
    check_owned(stored, outputs)
    # Only live can tell whether an engine still depends on these weights.
    if stored.record.job != spec.job and (stored.folder / ROLLBACK).exists():
        raise InputError(
            f"--overwrite would delete {stored.folder / ROLLBACK}, which `live --rollback` needs. "
            "Name another --out, or delete that folder if no engine serves its run."
        )


def _resume_or_clear(stored: StoredRun, spec: RunSpec[Any], outputs: Collection[str], is_replacement: bool) -> bool:
    """Make the stored run ready to go on and return True, or remove a dry run or a stale replacement.

    Raises if the folder holds another run, or this one finished.
    """
    folder, report = stored.folder, read_json_or_empty(stored.folder / "report.json")
    differences = [] if stored.record.dry_run else spec.differences(stored, spec.free_to_change(folder))
    if differences and not is_replacement:
        raise InputError(
            f"--out {folder} holds another run: {'; '.join(differences)}. Name another folder, or add --overwrite."
        )
    if not (stored.record.dry_run or differences):
        # A failed run gets another try when a setting that may mend it has changed.
        is_changed = not spec.is_closed(folder) and spec.differences(stored, JobSettings.FREE_TO_CHANGE)
        if not report or is_changed or spec.settings.has_work_left(folder, report):
            check_owned(stored, [name for name in outputs if name not in stored.record.written])
            stored.migrate()
            migrate_checkpoints(stored)
            remove(folder / "report.json")
            logger.info(f"Resuming {folder}")
            return True
        if not is_replacement:
            _check_outputs(folder, report["outputs"])
            raise AlreadyFinishedError(folder, report["status"])
        if report["status"] == "passed":
            replace_run(folder.parent)
            raise AlreadyFinishedError(folder.parent, "passed")
    _check_replaceable(stored, spec, () if spec.settings.dry_run else [*WORKING_FOLDERS, *outputs])
    remove_run(stored)
    return False


def _check_outputs(folder: Path, digests: dict[str, str]) -> None:
    for name, digest in digests.items():
        if not (folder / name).exists() or sha256(folder / name) != digest:
            raise InputError(f"{folder / name} is gone or changed since its run. Add --overwrite to make it again.")


def _new_folder(job: str) -> Path:
    parent = Path("runs", job)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (stamp if attempt == 1 else f"{stamp}-{attempt}" for attempt in range(1, 1000))
    return next(parent / name for name in names if not (parent / name).exists())
