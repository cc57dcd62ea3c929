"""run.json: what identifies a run, and what it must keep from one attempt to the next."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shared.files import read_json_or_empty, suffix_of, write_json
from shared.run import built_in

RECORD, RUN_FORMAT = "run.json", 3
ANY_FILE = "*"  # in place of the files within an output
ROLLBACK = "checkpoint/before"  # live's weights from before its run
Digests = dict[str, str]  # of one input: each file's SHA-256 by its path, or a hub revision by its name
# From the digests of the questions that are left, and their number: those to try in order, and how many to take.
SplitRule = Callable[[Iterable[str], int], tuple[Iterable[str], int]]
_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".md")  # part of the stored ids


def content_ids(digests: Digests) -> list[str]:
    """Each digest, with the part of its name that decides the rows: a file's format, or a hub config and split."""
    ids = []
    for name, digest in digests.items():
        if suffix_of(Path(name)) in _DATA_SUFFIXES:
            ids.append(digest + suffix_of(Path(name)))
        else:
            ids.append(digest if Path(name).is_absolute() else ":".join([digest, *name.split(":")[1:]]))
    return ids


def status_of(folder: Path) -> str | None:
    """The status in a run's report, or None if it has not finished."""
    return read_json_or_empty(folder / "report.json").get("status")


def files_within(output: Path) -> list[str]:
    return sorted(str(path.relative_to(output)) for path in output.rglob("*") if not path.is_dir())


@dataclass(frozen=True)
class RunRecord:
    job: str
    dry_run: bool
    settings: dict[str, Any]
    defaults: list[str]  # the settings that the user left out
    built_in: dict[str, Any]  # the defaults that the job applied itself
    inputs: dict[str, list[str]]  # the content ids of each setting's files
    split: dict[str, list[str]]  # the digests of each held-out part's questions
    outputs: list[str]  # the names that the job may write beside the files of every run
    written: dict[str, list[str]]  # those that it has written, with the files within each folder
    commits: dict[str, str] = field(default_factory=dict)  # of each setting that names something on the hub

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, {"format": RUN_FORMAT, **asdict(self)})


@dataclass(frozen=True)
class StoredRun:
    """A run folder as the next attempt sees it."""

    folder: Path
    record: RunRecord

    def changed_inputs(self, inputs: Mapping[str, Digests]) -> set[str]:
        """The settings whose files are not those that the run had. Where they lie does not count."""
        stored = self.record.inputs
        return {name for name in {*stored, *inputs} if stored.get(name, []) != content_ids(inputs.get(name, {}))}

    def foreign_files(self, output: str) -> list[Path]:
        """What others have put into an output that is a folder."""
        path, own = self.folder / output, self.record.written[output]
        return [] if ANY_FILE in own else [path / file for file in files_within(path) if file not in own]

    def built_in_files(self) -> dict[str, Path]:
        return {path.stem: path for path in (self.folder / built_in.FOLDER).glob("*")}

    def split_rules(self) -> dict[str, SplitRule]:
        def recorded(questions: list[str]) -> SplitRule:
            return lambda *_: (questions, len(questions))

        return {part: recorded(questions) for part, questions in self.record.split.items()}

    def migrate(self) -> None:
        """Bring the folder's other files to today's format before the run goes on. Safe to cut short and repeat."""
