"""A source's rows in a temporary database, which de-duplicates, groups and shuffles them on disk.

Rows are grouped by their question, which is the first user turn. Where many rows share that, as chats do that open
with a greeting, it is the next user turn that few share, or else the system prompt and the tools.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from shared.data.labels import MOST_LABELS, answer_of, are_labels, as_label
from shared.data.reading import read_serialised_rows
from shared.data.rows import ALSO_HELD_OUT, REPEATED, Message, Row, RowCounts
from shared.data.sources import Source
from shared.errors import OutsideError
from shared.logs import track

# A prompt is common in more than a tenth of the rows, or more than 100 of them, but never in 4 or fewer.
_COMMON_SHARE, _COMMON_ROWS, _NEVER_COMMON_ROWS = 0.1, 100, 4
_SAMPLE_ROWS = 1000
_LARGE_GROUP = 3  # times the mean
_to_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False, default=str).encode


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _digest(value: Any) -> bytes:
    return _hash(_to_sorted_json(value))


def _entry(row: Row, body: bytes) -> tuple[bytes, bytes, bytes, bytes]:
    content = row.content
    content.pop("reply", None)  # it only spells the answer again
    return _digest(row.question), _digest(content), row.where.encode(errors="surrogatepass"), body


def _row(location: bytes, body: bytes) -> Row:
    return Row(location.decode(errors="surrogatepass"), **json.loads(body.decode()))


class RowStore:
    """The distinct rows of a source, grouped by their question."""

    def __init__(self, source: Source, columns: dict[str, str], by_first_turn: bool = False) -> None:
        """With `by_first_turn`, the question is the first user turn even where that is common."""
        self.source, self.counts, self.by_first_turn = source, RowCounts(), by_first_turn
        self.labels: list[str] = []  # those that `find_classes` has found
        self._has_classes = False
        self._common: set[bytes] = set()
        self._database = sqlite3.connect("")  # SQLite's own temporary file, deleted on closing
        self._database.execute("CREATE TABLE rows (question BLOB, digest BLOB, location BLOB, body BLOB)")
        self._database.execute("CREATE TABLE shuffle (key BLOB, row INTEGER)")
        try:
            entries = (_entry(*each) for each in read_serialised_rows(source, columns, self.counts))
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", entries)
            # Sorting once is much faster than keeping an index of random keys while the rows come.
            self._database.execute("CREATE INDEX by_question ON rows (question, digest)")
            self._drop_repeats()
            if not by_first_turn:
                self._find_common_prompts()
        except sqlite3.OperationalError as error:
            raise OutsideError(f"Cannot index {source.name}: {error}. Point TMPDIR at a disk with room.") from error

    def size(self) -> int:
        return int(self._database.execute("SELECT COUNT(*) FROM rows").fetchone()[0])

    def _drop_repeats(self) -> None:
        repeats = """rowid IN (
            SELECT rows.rowid FROM
            (SELECT question, digest, MIN(rowid) AS first FROM rows GROUP BY question, digest HAVING COUNT(*) > 1)
            CROSS JOIN rows USING (question, digest) WHERE rows.rowid > first)"""
        self._drop(REPEATED, repeats)

    def _drop(self, reason: str, condition: str, *parameters: Any) -> None:
        dropped = None
        for (dropped,) in self._database.execute(f"SELECT location FROM rows WHERE {condition}", parameters):
            self.counts.drop(reason, dropped.decode(errors="surrogatepass"))
        if dropped is not None:
            self._database.execute(f"DELETE FROM rows WHERE {condition}", parameters)

    def _groups(self, clause: str, *parameters: Any) -> Iterator[bytes]:
        query = f"SELECT question FROM rows GROUP BY question {clause}"
        return (question for (question,) in self._database.execute(query, parameters))

    def _find_common_prompts(self) -> None:
        most = max(_NEVER_COMMON_ROWS, min(_COMMON_ROWS, _COMMON_SHARE * self.size()))
        while True:  # the turn after a greeting may be common too
            found = set(self._groups("HAVING COUNT(*) > ?", most)) - self._common
            if not found:
                return
            self._regroup(found)

    def _regroup(self, common: set[bytes]) -> None:
        """Take these prompts as common too, and move the rows that ask them to their next question."""
        added = common - self._common
        self._common |= added
        for old in added:
            rowids = self._database.execute("SELECT rowid FROM rows WHERE question = ? ORDER BY +rowid", (old,))
            for (rowid,) in track(rowids, "Grouping the rows that open alike"):
                new = self._question(self._read(rowid))
                if new != old:
                    self._database.execute("UPDATE rows SET question = ? WHERE rowid = ?", (new, rowid))

    def _question(self, row: Row) -> bytes:
        messages = row.messages or []
        for message in messages:
            if message["role"] == "user" and _digest(message["content"].split()) not in self._common:
                return _digest(message["content"].split())
        system = [message["content"].split() for message in messages if message["role"] == "system"]
        context = _digest({"system": system, "tools": row.tools})
        return context if (system or row.tools) and context not in self._common else _digest(row.question)

    def _read(self, rowid: int) -> Row:
        return _row(*self._database.execute("SELECT location, body FROM rows WHERE rowid = ?", (rowid,)).fetchone())

    def questions(self) -> int:
        return int(self._database.execute("SELECT COUNT(DISTINCT question) FROM rows").fetchone()[0])

    def sample(self) -> list[Row]:
        """Some rows that stand for all. They do not depend on the order of the file."""
        query = "SELECT location, body FROM rows ORDER BY question, digest LIMIT ?"
        return [_row(*each) for each in self._database.execute(query, (_SAMPLE_ROWS,))]

    def in_file_order(self) -> Iterator[tuple[str, Row]]:
        """Yield each row with the digest of its question."""
        for question, *row in self._database.execute("SELECT question, location, body FROM rows ORDER BY rowid"):
            yield question.hex(), _row(*row)

    def find_classes(self, are_stated: bool) -> None:
        """Note each question's class: its source, and its answer if the answers look like labels or are stated so."""
        has_labels = are_stated or are_labels(list(map(answer_of, self.sample())))
        self._has_classes = has_labels or len(self.source.names) > 1
        if not self._has_classes:
            return
        self._database.execute("CREATE TABLE classes (question TEXT PRIMARY KEY, label TEXT, origin INTEGER)")
        rows = self.in_file_order()
        classes = ((question, as_label(answer_of(row)) if has_labels else "", row.origin) for question, row in rows)
        upsert = "INSERT INTO classes VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET label = MIN(label, excluded.label)"
        self._database.executemany(upsert, track(classes, "Finding the classes"))
        by_size = "SELECT label FROM classes GROUP BY label ORDER BY COUNT(*) DESC, label LIMIT ?"
        self.labels = [label for (label,) in self._database.execute(by_size, (10 * MOST_LABELS * has_labels,))]

    def question_digests(self, by_class: bool = False) -> Iterator[str]:
        """Yield the questions' digests in rising order, or `by_class` if there are any. Some may be taken meanwhile.

        Common prompts and others with many rows come last, the smallest first, because they would swell a part.
        """
        most = _LARGE_GROUP * self.size() / max(1, self.questions())
        late = set() if self.by_first_turn else {*self._groups("HAVING COUNT(*) > ?", most), *self._common}
        for question in self._by_class() if by_class and self._has_classes else self._by_digest():
            if question not in late:
                yield question.hex()
        by_size = sorted((self._size_of(question), question) for question in late)
        yield from (question.hex() for size, question in by_size if size)

    def _by_digest(self) -> Iterator[bytes]:
        following, question = "SELECT MIN(question) FROM rows WHERE question > ?", b""
        while question := self._database.execute(following, (question,)).fetchone()[0]:
            yield question

    def _by_class(self) -> Iterator[bytes]:
        """One question of each class, and then each class by its share. Its last question comes last, to be trained."""
        query = """SELECT question FROM (
            SELECT question, ROW_NUMBER() OVER (PARTITION BY label, origin ORDER BY question) AS rank,
            COUNT(*) OVER (PARTITION BY label, origin) AS size FROM classes)
            ORDER BY rank = size, (rank - 1.0) / size, size DESC, question"""
        questions = (bytes.fromhex(question) for (question,) in self._database.execute(query))
        return filter(self._size_of, questions)

    def _size_of(self, question: bytes) -> int:
        return int(self._database.execute("SELECT COUNT(*) FROM rows WHERE question = ?", (question,)).fetchone()[0])

    def take_question(self, digest: str) -> list[Row]:
        """Remove and return all rows of one question, to be scored. Answers to a common opening become context."""
        question = bytes.fromhex(digest)
        found = self._database.execute(
            "SELECT location, body FROM rows WHERE question = ? ORDER BY digest", (question,)
        )
        rows = [_row(*each) for each in found]
        self._database.execute("DELETE FROM rows WHERE question = ?", (question,))
        for row in rows if self._common else ():
            self._unweight_opening(row.messages or [])
        return rows

    def _unweight_opening(self, messages: list[Message]) -> None:
        asks = (at for at, turn in enumerate(messages) if turn["role"] == "user")
        own = next((at for at in asks if _digest(messages[at]["content"].split()) not in self._common), 0)
        if any(turn["role"] == "assistant" and turn.get("weight", 1) for turn in messages[own:]):
            for turn in messages[:own]:
                if turn["role"] == "assistant":
                    turn["weight"] = 0

    def exclude(self, held_out: "RowStore") -> None:
        """Drop the rows that ask what a held-out row asks."""
        if not self.by_first_turn:
            self._regroup(held_out._common)
            held_out._regroup(self._common)
        for question in held_out._groups(""):
            self._drop(ALSO_HELD_OUT, "question = ?", question)

    def shuffled(self, seed: str) -> Iterator[Row]:
        # The keys are made outside of SQLite, which would swallow the exception that a signal raises in a callback.
        start = _to_sorted_json([seed, ""]).removesuffix('"]')
        digests = track(self._database.execute("SELECT digest, rowid FROM rows"), "Shuffling the rows")
        self._database.execute("DELETE FROM shuffle")
        keys = ((_hash(f'{start}{digest.hex()}"]'), rowid) for digest, rowid in digests)
        self._database.executemany("INSERT INTO shuffle VALUES (?, ?)", keys)
        for (rowid,) in self._database.execute("SELECT row FROM shuffle ORDER BY key"):
            yield self._read(rowid)
