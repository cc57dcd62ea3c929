"""Talk to a run's model, a GGUF file or a server in the terminal."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from shared.config.parsing import parse_settings
from shared.config.settings import flag
from shared.data.rows import Message, Row, UnusableRowError
from shared.engines.settings import ServerSettings
from shared.errors import InputError
from shared.files import decoded
from shared.logs import configure_logging, printable
from shared.run.lineage import Prompting, prompting_of

if TYPE_CHECKING:
    from shared.evaluation.local import LocalModel
    from shared.evaluation.served import ServedModel

_AS_IN_JOBS = ("system", "chat_template_kwargs", "device", "dtype", "api_key_file")
_HINT = "/new begins another chat, /tool TEXT returns a tool's result, and Ctrl-D ends."


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, ServerSettings]:
    epilog = "Piped, it answers one prompt a line, each by itself, and writes a line break in an answer as \\n."
    parser = argparse.ArgumentParser("strop chat", description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument(
        "model", metavar="RUN", help="A run folder, a model, an adapter, a GGUF file or a server's URL."
    )
    parser.add_argument("--system", help="Default: the system prompt that the model was trained with.")
    parser.add_argument("--no-tools", action="store_true", help="Leave out the tools that it was trained with.")
    parser.add_argument("--temperature", type=float, default=0, help="Default: 0, which is greedy.")
    parser.add_argument("--max-new-tokens", type=int, default=1024, help="The longest answer. Default: 1024.")
    parser.add_argument("--served-model", help="Which of a server's models to ask, if it has several.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    for name in _AS_IN_JOBS[1:]:
        parser.add_argument(flag(name), help=ServerSettings.model_fields[name].description)
    given = parser.parse_args(argv)
    if not (0 <= given.temperature <= 100 and given.max_new_tokens > 0):
        raise InputError("--temperature must be from 0 to 100, and --max-new-tokens 1 or more.")
    flags = [f"{flag(name)}={getattr(given, name)}" for name in _AS_IN_JOBS if getattr(given, name) is not None]
    return given, parse_settings("chat", ServerSettings, flags + [f"--server={given.model}"] * ("://" in given.model))


def _open(
    given: argparse.Namespace, settings: ServerSettings, switches: dict[str, Any], stack: ExitStack
) -> "LocalModel | ServedModel":
    """The imports wait until here, so that a mistake in the command shows at once."""
    from shared.data.template import TemplateOptions
    from shared.engines.client import connect
    from shared.evaluation.served import ServedModel

    if "://" in given.model:
        return ServedModel(connect(settings, given.model), given.served_model, switches)
    from shared.evaluation.opening import open_any_model
    from shared.model.devices import choose_compute

    compute = choose_compute(settings.device, settings.dtype, tuned=False)
    model = open_any_model(given.model, compute, TemplateOptions(switches), given.trust_remote_code, stack)
    return stack.enter_context(model.loaded())


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` a history and editing)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    with decoded(sys.stdin.buffer) as text:
        try:
            yield from (line.rstrip("\n") for line in text)
        except UnicodeDecodeError:
            raise InputError("The piped prompts are not UTF-8 or UTF-16 text. Save them as UTF-8.") from None


def main(argv: Sequence[str]) -> int:
    given, settings = _parse(argv)
    configure_logging(to_stderr=True)
    trained = Prompting() if "://" in given.model else prompting_of(given.model)
    system, tools = settings.system or trained.system, None if given.no_tools else trained.tools
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    is_typed, messages = sys.stdin.isatty(), opening
    with ExitStack() as stack:
        model = _open(given, settings, trained.switches | settings.template_kwargs, stack)
        if is_typed:
            print(printable(f"This is {model.name}. {_HINT}"))
        lines = _typed_lines() if is_typed else _piped_lines()
        for number, line in enumerate(lines, 1):
            if not line.strip() or (is_typed and line.strip() == "/new"):
                messages = opening if line.strip() else messages
                print(end="" if is_typed else "\n")
                continue
            is_result = is_typed and line.startswith("/tool ")
            turn = {"role": "tool", "content": line[6:]} if is_result else {"role": "user", "content": line}
            chat, answer = Row(f"line {number}", [*messages, turn], tools), ""
            try:
                for piece in model.stream(chat, given.max_new_tokens, given.temperature):
                    piece = piece if answer else piece.lstrip()
                    answer += piece
                    print(printable(piece if is_typed else piece.replace("\n", "\\n")), end="", flush=True)
            except UnusableRowError as error:
                if not is_typed:
                    raise InputError(f"Line {number} cannot be asked: {error}. Mend it.") from error
                print(printable(f"This cannot be asked: {error}. /new begins another chat."))
                continue
            print(flush=True)
            if is_typed:
                messages = [*messages, turn, model.as_turn(answer)]
    return 0
