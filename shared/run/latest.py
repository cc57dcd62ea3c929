"""The link runs/JOB/latest."""

from contextlib import suppress
from pathlib import Path

from shared.files import read_json_or_empty


def link_latest(job: str, finished: Path) -> None:
    """Point runs/JOB/latest at the real run there that passed last, now that this one has finished."""
    parent = Path("runs", job)
    if finished.resolve().parent != parent.resolve():
        return
    link, partial = parent / "latest", parent / f".latest-{finished.resolve().name}"
    reports = sorted(parent.glob("[0-9]*/report.json"), key=lambda path: (path.stat().st_mtime_ns, path), reverse=True)
    newest = next(filter(_is_real_and_passed, reports), None)
    with suppress(OSError):  # some volumes have no symbolic links
        if newest and (link.is_symlink() or not link.exists()):
            partial.symlink_to(newest.parent.name)
            partial.replace(link)
        elif link.is_symlink():
            link.unlink()


def _is_real_and_passed(path: Path) -> bool:
    report = read_json_or_empty(path)
    return report.get("status") == "passed" and not report["settings"]["smoke"]
