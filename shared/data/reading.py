"""A source's records as rows, with each that is lost counted, and the refusal of a source that gives none."""

import json
import string
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from shared.config.settings import format_columns
from shared.data.marks import as_flag
from shared.data.rows import Record, Row, RowCounts, UnusableRowError
from shared.data.shapes import UnknownShapeError, has_rejected_answer, to_rows, with_rejected_answer
from shared.data.sources import Source
from shared.data.values import as_text, check_nesting, normal_key, present_fields
from shared.errors import InputError, did_you_mean
from shared.logs import logger, track

_UNKNOWN_ROWS_TO_REFUSE = 100
_CLASS_NAME_WORDS = 2
_FORMATTED = "formatted prompt"
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


def read_rows(source: Source, columns: dict[str, str], counts: RowCounts) -> Iterator[Row]:
    """Yield the usable rows in file order, and count all of them and those dropped."""
    return (row for row, _ in read_serialised_rows(source, columns, counts))


def read_serialised_rows(source: Source, columns: dict[str, str], counts: RowCounts) -> Iterator[tuple[Row, bytes]]:
    """As `read_rows`, with each row's content as JSON."""
    formatted = format_columns(source.prompt_format)
    unseen = {f"--columns {role}={name}": name for role, name in columns.items()}
    unseen |= {f"--prompt-format has {{{name}}}": name for name in formatted}
    usable, unknown, first_unknown, own_systems = 0, 0, None, 0
    first_keys: list[Any] = []
    label_rates_answers = cache(partial(_label_rates_answers, source, columns))
    for record in track(_records(source, columns), "Reading rows"):
        if unseen:
            first_keys = first_keys or _keys(record.value)
            names = set(map(normal_key, _keys(record.value)))
            unseen = {given: name for given, name in unseen.items() if normal_key(name) not in names}
        try:
            rows = _rows(record, source, columns, label_rates_answers)
            if source.reads_pairs:
                rejected = _rows(with_rejected_answer(record, columns), source, columns)[0]
                rows = [replace(row, rejected=with_system(rejected, source.system).content) for row in rows]
        except UnusableRowError as error:
            counts.rows += 1
            counts.drop_unread(error, record.where)
            if isinstance(error, UnknownShapeError) and not usable:
                unknown, first_unknown = unknown + 1, first_unknown or record
                if unknown >= _UNKNOWN_ROWS_TO_REFUSE:
                    break
            if counts.for_columns >= 10 * _UNKNOWN_ROWS_TO_REFUSE and not usable and not unseen:
                break
            continue
        counts.rows += len(rows)
        if has_rejected_answer(record) and not source.reads_pairs:
            counts.cut("its rejected answer is not trained; `sft --loss dpo` trains on both", record.where)
        for row in rows:
            if source.system and row.messages:
                own_systems += row.messages[0]["role"] == "system"
                row = with_system(row, source.system)
            try:
                body = _to_json(row.content | {"origin": record.origin} if record.origin else row.content).encode()
            except UnicodeEncodeError:  # JSON allows lone surrogates, and no tokenizer takes them
                counts.drop_unread(UnusableRowError("it holds half of a Unicode character"), row.where)
                continue
            usable += 1
            yield row, body
    if first_unknown and not usable and not isinstance(first_unknown.value, dict):
        raise InputError(f"{first_unknown.where} has no columns for --columns to name. Leave out --columns.")
    for given, name in unseen.items() if counts.rows else ():
        raise InputError(
            f"{given}: no row of {source.name} has such a column. "
            f"Name one of those that it has, such as {first_keys!s:.200}.{did_you_mean(name, map(str, first_keys))}"
        )
    if first_unknown and not usable:
        raise InputError(
            f"{first_unknown.where}: its keys {list(first_unknown.value)!s:.200} are not a known shape. "
            "Map them with --columns, such as prompt=NAME,answer=NAME or text=NAME."
        )
    if not usable:
        raise InputError(f"{source.name} has no usable rows. {'; '.join(counts.lines()) or 'It is empty'}.")
    if own_systems:
        logger.warning(f"{own_systems:,} rows of {source.name} keep their own system prompt, in place of --system.")


def with_system(row: Row, system: str | None) -> Row:
    """A chat with this system prompt, unless it has its own."""
    if not (system and row.messages) or row.messages[0]["role"] == "system":
        return row
    return replace(row, messages=[{"role": "system", "content": system}, *row.messages])


def _records(source: Source, columns: dict[str, str]) -> Iterator[Record]:
    """The columns of --prompt-format tell a table's header as those of --columns do."""
    formatted = format_columns(source.prompt_format)
    return source.records(
        columns | {name: name for name in formatted} | {"prompt": formatted[0]} if formatted else columns
    )


def _rows(
    record: Record, source: Source, columns: dict[str, str], label_rates_answers: Callable[[], bool] = lambda: False
) -> list[Row]:
    if source.prompt_format and isinstance(record.value, dict):
        record, columns = _with_prompt(record, source.prompt_format, columns), columns | {"prompt": _FORMATTED}
    elif source.prompt_format:
        raise UnusableRowError("it has no columns for --prompt-format")
    return list(to_rows(record, columns, label_rates_answers))


def _with_prompt(record: Record, prompt_format: str, columns: dict[str, str]) -> Record:
    """Put the prompt in the place of the columns that it is made of. An empty one adds nothing."""
    check_nesting(record.value)
    fields, used = present_fields(record.value), set(map(normal_key, format_columns(prompt_format)))
    if used.isdisjoint(fields):
        raise UnusableRowError("the columns of --prompt-format are empty")
    parts = string.Formatter().parse(prompt_format)
    prompt = "".join(text + (_cell(fields.get(normal_key(name))) if name else "") for text, name, _, _ in parts)
    used -= set(map(normal_key, columns.values()))
    rest = {key: value for key, value in record.value.items() if normal_key(key) not in used}
    return record._replace(value=rest | {_FORMATTED: prompt})


def _cell(value: Any) -> str:
    return _to_json(value) if isinstance(value, list | dict) else as_text(value)


def _keys(value: Any) -> list[Any]:
    """A record's keys, with those of Self-Instruct's instances."""
    if not isinstance(value, dict):
        return []
    instances = value["instances"] if isinstance(value.get("instances"), list) else []
    return [*value, *(key for instance in instances if isinstance(instance, dict) for key in instance)]


def _labelled_answers(source: Source, columns: dict[str, str]) -> Iterator[tuple[Any, str]]:
    for record in _records(source, columns):
        try:
            label = present_fields(record.value).get("label") if isinstance(record.value, dict) else None
            answers = [row.last_answer for row in _rows(record, source, columns)]
        except UnusableRowError:
            continue
        for answer in filter(None, answers) if label is not None else ():
            yield as_flag(label), answer["content"] if isinstance(answer, dict) else str(answer)


def _label_rates_answers(source: Source, columns: dict[str, str]) -> bool:
    """Whether `label` tells good answers from bad ones, as in KTO. It is a class where the answers only name it."""
    names: dict[float, str] = {}
    names_classes = True
    for label, answer in _labelled_answers(source, columns):
        if isinstance(label, bool):
            if as_flag(answer.strip(" .")) != label:
                return True
        elif label in (0, 1):
            names_classes &= names.setdefault(label, answer) == answer and len(answer.split()) <= _CLASS_NAME_WORDS
        else:
            return False
    if not names_classes:
        raise InputError(
            f"The label column of {source.name} holds 0 and 1, which may be classes, or bad and good answers. "
            "Add --columns label=label to train only the rows with 1, or rename the column to train all."
        )
    return False
