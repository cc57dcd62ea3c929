"""Settings from the command line, the environment and a YAML file, in that order of precedence."""

import argparse
import inspect
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, cast, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from shared.config.settings import ENV_PREFIX, JobSettings, flag
from shared.errors import InputError, did_you_mean
from shared.files import read_text
from shared.logs import logger

Settings = TypeVar("Settings", bound=JobSettings)
_OTHER_VARIABLES = ("STROP_CONFIG", "STROP_TEST_DATA", "STROP_CACHE", "STROP_API_KEY", "STROP_MEMORY_LIMIT")
_MAX_BYTES = 2**20
_COMMA_LISTS = ("layers", "chat_template_kwargs")  # which are kept as text
_USUAL, _LAST = "most used", JobSettings.HEADING
_DATA_SETTINGS = ("data", "eval_data", "split_from", "columns", "prompt_format", "system", "max_unusable")
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_NAME = re.compile(r"[a-z]{1,12}(_[a-z]{1,12})*")  # any other key may be a secret on a broken line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _heading(name: str, job: str, kind: type[JobSettings]) -> str:
    """The group of a setting in --help."""
    if name in kind.USUAL:
        return _USUAL
    owners = [each for each in kind.__mro__ if name in getattr(each, "model_fields", ())]
    if owners[-1] is kind:
        return f"more of {job}"
    return "data" if name in _DATA_SETTINGS else cast(str, owners[-1].HEADING)  # type: ignore[attr-defined]


def _build_parser(job: str, kind: type[JobSettings], recipes: Path) -> _Parser:
    parser = _Parser(
        prog=f"strop {job}",
        usage="%(prog)s [--SETTING VALUE ...]",
        description=f"{kind.__doc__}\n\nexample:\n  strop {job} {kind.EXAMPLE}",
        epilog=f"Each setting is also an environment variable ({ENV_PREFIX}EVAL_DATA), a key in the --config\nfile "
        "(eval_data) and a Make variable (EVAL_DATA). Flags beat the environment,\nwhich beats the file.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    headings = {name: _heading(name, job, kind) for name in [*kind.USUAL, *kind.model_fields]}
    order = dict.fromkeys([_USUAL, "data", f"more of {job}", *sorted(set(headings.values()) - {_LAST}), _LAST])
    groups = {heading: parser.add_argument_group(heading) for heading in order}
    for name, heading in headings.items():
        field, group = kind.model_fields[name], groups[heading]
        text = (field.description or "").replace("%", "%%")
        if field.default not in (None, {}, [], (), "") and field.default is not False:
            default = ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
            text += f" Default: {default}."
        if bool in (field.annotation, *get_args(field.annotation)):
            # The optional value is for Make, which turns SMOKE=1 into --smoke=1.
            group.add_argument(flag(name), nargs="?", const=True, metavar="BOOL", help=text)
            group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            metavar = "|".join(choices) or name.split("_")[-1].upper()
            group.add_argument(flag(name), action="append", metavar=metavar, help=text)
    names = ", ".join(sorted(path.stem for path in recipes.glob("*.yaml")))
    text = "A YAML file of settings" + (f", or a recipe: {names}." if names else ".")
    groups[_USUAL].add_argument("--config", metavar="FILE", help=text)
    groups[_LAST].add_argument("-h", "--help", action="help", help="Show this text.")
    return parser


def _join(name: str, annotation: Any, values: list[str]) -> Any:
    """The value of a flag that may be repeated. Settings that hold several things take all, and others the last."""
    for value in values:
        check_not_empty(flag(name), value)
    if _holds(annotation, tuple):
        return values
    if name in ("engine_args", "serve_args"):
        return " ".join(values)
    if len(values) > 1 and (name in _COMMA_LISTS or _holds(annotation, list) or _holds(annotation, dict)):
        if any(value.lstrip().startswith("{") for value in values):
            raise InputError(f"{flag(name)} is given twice. Put it all in one JSON object.")
        return ",".join(value.strip(" []") for value in values)
    return values[-1]


def _holds(annotation: Any, container: type) -> bool:
    return get_origin(annotation) is container or any(_holds(each, container) for each in get_args(annotation))


def parse_settings(job: str, kind: type[Settings], argv: Sequence[str]) -> Settings:
    """Parse and validate a job's settings. `model_fields_set` of the result names those that the user gave."""
    recipes = Path(inspect.getfile(kind)).with_name("recipes")
    parsed, unknown = _build_parser(job, kind, recipes).parse_known_args(argv)
    if unknown and not unknown[0].startswith("-"):
        # It is not repeated, because it may be the second half of `--engine-args=--api-key KEY`.
        raise InputError(
            f"Argument {list(argv).index(unknown[0]) + 1} belongs to no setting. "
            f"Put quotes around a value with spaces or a *. See `strop {job} --help`."
        )
    if unknown:
        name = re.split(r"[=\s]", unknown[0])[0]
        hint = did_you_mean(name, map(flag, [*kind.model_fields, "config"]))
        raise InputError(f"{job} has no setting {name}.{hint} See `strop {job} --help`.")
    flags = {
        name: _join(name, kind.model_fields[name].annotation, value) if isinstance(value, list) else value
        for name, value in vars(parsed).items()
    }
    _check_environment(job, kind)
    for name in [*kind.model_fields, "config"]:
        variable = ENV_PREFIX + name.upper()
        check_not_empty(flag(name) if name in flags else variable, flags.get(name, os.environ.get(variable)))
    config = flags.pop("config", os.environ.get("STROP_CONFIG"))
    environment = EnvSettingsSource(kind)()
    from_file = read_config(config, recipes, list(kind.model_fields), kind.NESTED) if config else {}

    origins = {name: f"{name} in {config}" for name in from_file}
    origins |= {name: ENV_PREFIX + name.upper() for name in environment} | {name: flag(name) for name in flags}
    try:
        settings, given = kind(**from_file | environment | flags), set(origins)
        if settings.smoke:
            settings = kind(**from_file | environment | kind.SMOKE | flags)
            given = (given - kind.SMOKE.keys()) | flags.keys()
    except ValidationError as error:
        raise InputError("\n".join(_describe(problem, origins) for problem in error.errors())) from error
    # What --smoke or a validator fills in is a default too, so it must not count as set.
    return cast(Settings, kind.model_construct(given, **dict(settings)))


def check_not_empty(name: str, value: Any) -> None:
    """Refuse an empty value, which is what an unset shell variable gives. Only an engine's arguments may be."""
    if isinstance(value, str) and not value.strip() and not name.upper().replace("-", "_").endswith("_ARGS"):
        raise InputError(f"{name} is empty. Is it from a variable that is not set? Give it a value, or leave it out.")


def _check_environment(job: str, kind: type[JobSettings]) -> None:
    known = [name.upper() for name in kind.model_fields]
    for variable in os.environ:
        name = variable.removeprefix(ENV_PREFIX)
        if name == variable or name.upper() in known or variable in _OTHER_VARIABLES:
            continue
        hint = did_you_mean(name, known, cutoff=0.8)
        if hint:
            raise InputError(f"{job} has no setting {variable}.{hint.replace('mean ', f'mean {ENV_PREFIX}')}")
        logger.warning(f"{variable} is set, but {job} has no such setting.")


def _describe(problem: Any, origins: dict[str, str]) -> str:
    message: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = problem["loc"][0]
    # YAML joins an indented line to the value above it, and that line may be a secret.
    is_joined = " in " in origins.get(name, "") and isinstance(problem["input"], str) and " " in problem["input"]
    value = "several words" if is_joined else f"{problem['input']!r:.80}"
    return f"{origins.get(name, flag(name))} is {value}: {message[0].lower()}{message[1:]}."


def read_config(name: str, recipes: Path, fields: list[str], nested: Collection[str] = ()) -> dict[str, Any]:
    """Read the file's settings as text, as flags give them, without YAML's typing (010 is 8, `no` is false).

    The `nested` ones stay nodes.
    """
    path = locate_config(name, recipes)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"--config {name} is larger than 1 MiB. Is it a data file? Those go in --data.")
    try:
        document = yaml.compose(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:  # the last two from a \U escape
        raise InputError(
            f"--config {name} cannot be read as YAML: {_problem(error)}. Mend it, or quote it as 'text'."
        ) from None
    if document is None:
        return {}
    return settings_in(document, name, fields, nested)


def settings_in(document: yaml.Node, name: str, fields: list[str], nested: Collection[str] = ()) -> dict[str, Any]:
    """The settings of a YAML mapping in the file `name`."""
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"--config {name}, line {document.start_mark.line + 1}, must hold `setting: value` lines.")
    values: dict[str, Any] = {}
    for key, node in document.value:
        where = f"{name}, line {key.start_mark.line + 1}"
        field = _scalar(key, where).strip().lower().replace("-", "_")
        if field not in fields:
            shown = repr(key.value) if _PLAIN_NAME.fullmatch(field) else "of that name"
            raise InputError(f"{where}: there is no setting {shown}.{did_you_mean(field, fields)}")
        if field in values:
            raise InputError(f"{where}: {field} is set twice. Remove one of the lines.")
        values[field] = node if field in nested else _value(node, where)
    return {field: value for field, value in values.items() if value is not None}


def _problem(error: Exception) -> str:
    """Describe a YAML error without quoting the line, which may hold a secret."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return str(error).replace('in "<unicode string>", ', "at ")
    parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
    said = [
        f"{text} in line {mark.line + 1}, column {mark.column + 1}" if mark else text for text, mark in parts if text
    ]
    return re.sub(r" '[\w!-]{2,}'", "", "; ".join(said))


def locate_config(name: str, recipes: Path) -> Path:
    """The file of this name, or else the job's recipe."""
    given = Path(name).expanduser()
    shipped = {path.stem: path for path in recipes.glob("*.yaml")}
    if given.exists() and not given.is_dir():
        return given
    recipe = shipped.get(name.removeprefix("recipes/").removesuffix(".yaml"))
    if recipe:
        return recipe
    raise InputError(f"--config {name} is neither a file nor a recipe ({', '.join(sorted(shipped))}).")


def _value(node: yaml.Node, where: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(item, where) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        pairs = {_scalar(key, where): _scalar(item, where) for key, item in node.value}
        if any(pairs[key.value] != item.value for key, item in node.value):
            raise InputError(f"{where}: one of its keys is set twice. Remove one of the lines.")
        return pairs
    plain = isinstance(node, yaml.ScalarNode) and node.style is None
    return None if plain and node.value in _NULLS else _scalar(node, where)


def _scalar(node: yaml.Node, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{where}: this value is nested too deeply. Give a value or a flat list.")
    if "\0" in node.value:
        raise InputError(f"{where}: between double quotes, \\0 is a NUL character. Use single quotes.")
    return str(node.value)
