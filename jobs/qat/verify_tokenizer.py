"""Whether llama.cpp makes of a text or a chat the ids that transformers does, and stops where that does."""

from typing import Any

from jobs.qat import runtime
from jobs.qat.gguf import container, rotation
from jobs.qat.gguf.container import Value
from jobs.qat.plan import Plan
from shared.data.template import Template, TemplateOptions
from shared.data.template_probes import PROBES, turn
from shared.engines.gguf.vocabulary import TEMPLATE, TOKENS, added_ids
from shared.errors import InputError
from shared.files import temporary_folder
from shared.model.loading import ModelSource
from shared.run.report import Check

_TEXT = "\nDon't panic:  12345 crêpes cost $67.80 in Zürich (東京 too)!\n\ndef f(x):\n    return x**2"
_BARE = "a sample text"
_TURNS = [turn("user", "What is the capital of France?"), turn("assistant", "Paris."), turn("user", "And of Peru?")]
_CHATS = {
    "a chat prompt": (_TURNS[:1], None),
    "a chat of several turns": (_TURNS, None),
    "a chat with a system turn": ([turn("system", "Be brief."), *_TURNS], None),
    "a chat with tools": (_TURNS[:1], PROBES["tools"][1]),
}
_MEND = (
    "llama.cpp adds at most one token before and one after a prompt, strips no spaces beside special tokens, and puts "
    "a space either before all text or before none. Mend add_prefix_space, legacy, lstrip or rstrip in the tokenizer's "
    "files, or the chat template"
)


def expectations(source: ModelSource, options: TemplateOptions) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """The request for the worker's task `split`, and the ids that transformers gives for each part of it."""
    tokenizer, template = source.tokenizer, Template(source.tokenizer, options)
    chats = {name: chat for name, chat in _CHATS.items() if tokenizer.chat_template and template.shown(*chat, True)}
    texts = {name: template.shown(*chat, prompt=True) for name, chat in chats.items()}
    wanted = {name: tokenizer.encode(text, add_special_tokens=False) for name, text in (texts | {_BARE: _TEXT}).items()}
    before, after = added_ids(tokenizer, next(iter(texts.values()), ""))
    request = {"text": _TEXT, "chats": chats, "stops": source.stop_ids, "switches": template.switches(None)}
    return request | {"now": options.now.isoformat()}, wanted | {"a plain prompt": before + wanted[_BARE] + after}


def compare(wanted: dict[str, list[int]], reply: dict[str, Any], tokenizer: Any) -> Check:
    faults = [f"does not stop at {token!r}" for token in tokenizer.convert_ids_to_tokens(reply["ignored_stops"])]
    for name, ids in wanted.items():
        theirs, ours = (tokenizer.convert_ids_to_tokens(each) for each in (reply[name], ids))
        if tokenizer.chat_template and name not in _CHATS:  # chats decide whether a text begins with a space
            theirs, ours = ([token for token in each[:2] if token != "▁"] + each[2:] for each in (theirs, ours))
        if theirs != ours:
            at = next((at for at, pair in enumerate(zip(theirs, ours, strict=False)) if pair[0] != pair[1]), -1)
            faults.append(f"has {theirs[at:][:3]} in {name}, where the model's tokenizer has {ours[at:][:3]}")
    outcome = faults[0] if faults else "splits text and chats, and stops, as transformers does"
    return Check.that("llama_cpp_tokenizer", not faults, f"llama.cpp {outcome}")


def check_tokenizer(
    python: runtime.Interpreter, metadata: dict[str, Value], plan: Plan, source: ModelSource, switches: dict[str, Any]
) -> list[Check]:
    """Give llama.cpp a file of this metadata alone. There is no check without llama.cpp or without a tokenizer."""
    if isinstance(python, str) or source.tokenizer is None or TOKENS not in metadata:
        return []
    request, wanted = expectations(source, TemplateOptions(switches))
    if plan.student and not str(plan.student.get(TEMPLATE)).endswith(str(source.tokenizer.chat_template)):
        request["chats"], wanted = {}, {_BARE: wanted[_BARE]}  # it has a template of its own
    with temporary_folder() as folder:
        # llama.cpp would refuse a rotation of tensors that are not there.
        keys = {key: value for key, value in metadata.items() if not key.startswith(rotation.PREFIX)}
        container.write(folder / "header.gguf", keys, {}, lambda _: [])
        try:
            reply = runtime.call_worker(python, "split", folder / "header.gguf", request, folder)
        except runtime.LlamaCppError as error:
            return [Check("llama_cpp_tokenizer", "failed", str(error))]
    return [compare(wanted, reply, source.tokenizer)]


def require_tokenizer(python: runtime.Interpreter, plan: Plan, source: ModelSource, switches: dict[str, Any]) -> None:
    """Refuse, before any training, a file that would fail the check."""
    for check in check_tokenizer(python, plan.metadata, plan, source, switches):
        if check.status == "failed" and plan.student:
            raise InputError(f"--student's tokenizer is not --model's: {check.detail}. Convert the student anew.")
        if check.status == "failed":
            raise InputError(f"A GGUF file cannot express --model's tokenizer: {check.detail}. {_MEND}.")
