"""Ollama's Modelfile: the chat prompt, the stops and the sampling settings, which it does not take from a GGUF file."""

import json
import re
from typing import Any

from jobs.qat.gguf.container import Gguf
from jobs.qat.settings import OUTPUT
from shared.data.template import Template, TemplateOptions
from shared.data.template_probes import MARK, turn
from shared.engines.gguf.vocabulary import STOPS, TEMPLATE

_PARAMETERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SYSTEM = "stropsystem"
# Each %s is what the Jinja template writes at that place. Ollama may cut a long chat so that an answer comes first.
_TURNS = (
    "{{ $begun := false }}{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "assistant" }}{{ if $begun }}%(answer)s{{ .Content }}{{ end }}{{ else if ne .Role "system" }}'
    "{{ if and $begun $last }}%(last)s{{ else if $begun }}%(later)s{{ else if $last }}%(only)s{{ else }}%(first)s"
    "{{ end }}{{ $begun = true }}{{ .Content }}{{ if $last }}%(end)s{{ end }}{{ end }}{{ end }}"
)


def _in_go(text: str) -> str:
    """As Go strings, since a Modelfile has no escapes, and its reader drops characters that do not print."""
    parts = (f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in text.split(_SYSTEM))
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in "{{ $.System }}".join(parts))


def _go_turns(template: Template, system: list[Any], bos: str) -> str | None:
    """The template in Go, from the text between marked turns. None if that text changes from turn to turn."""
    chats = ([*system, *(turn(("user", "assistant")[n % 2], MARK) for n in range(count))] for count in (1, 7))
    short, long = (template.shown(chat, prompt=True).removeprefix(bos).split(MARK) for chat in chats)
    if len(short) != 2 or len(long) != 8 or len(set(long[1:7:2])) > 1 or (long[2], long[7]) != (long[4], short[1]):
        return None
    places = {"only": short[0], "first": long[0], "answer": long[1], "later": long[2], "last": long[6], "end": long[7]}
    return _TURNS % {name: _in_go(text) for name, text in places.items()}


def modelfile(file: Gguf, tokenizer: Any, switches: dict[str, Any], system_prompt: str | None = None) -> str:
    lines = [f"FROM ./{OUTPUT}"]
    if TEMPLATE in file.metadata:
        # Before 0.30 Ollama runs no Jinja. Later ones prefer it to this where it has tools or thinking.
        template, adds_bos = Template(tokenizer, TemplateOptions(switches)), file.get("tokenizer.ggml.add_bos_token")
        bos = tokenizer.convert_ids_to_tokens(file.get("tokenizer.ggml.bos_token_id")) * adds_bos
        plain, system = (_go_turns(template, start, bos) for start in ([], [turn("system", _SYSTEM)]))
        go = f"{{{{ if .System }}}}{system}{{{{ else }}}}{plain}{{{{ end }}}}" if system else plain
        lines.append(f'TEMPLATE """{go}"""' if plain else "REQUIRES 0.30.0")
        if system_prompt and '"""' not in f'{system_prompt}""':  # a Modelfile has no escapes
            lines.append(f'SYSTEM """{system_prompt}"""')
    for index in file.get(STOPS, ()):
        text = str(tokenizer.added_tokens_decoder.get(index, ""))
        if re.fullmatch(r'[^"]+', text) and text.isprintable():  # any other cannot be written, and stops by its id
            lines.append(f'PARAMETER stop "{text}"')
    stated = {name: file.get(f"general.sampling.{key}") for key, name in _PARAMETERS.items()}
    stated["repeat_penalty"] = file.get("general.sampling.penalty_repeat", 1)  # Ollama's own may be 1.1
    lines += [f"PARAMETER {name} {number:g}" for name, number in stated.items() if number is not None]
    return "\n".join([*lines, ""])
