"""Runs or quantises a GGUF file in llama.cpp. It is a process of its own because llama.cpp aborts on a bad file.

Usage: llama_cpp_worker.py run|split|quantize MODEL FOLDER. It reads FOLDER/request.json, and writes its results there.
"""

import ctypes
import itertools
import json
import re
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np


def run(model: str, request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Save the logits of each row's last `kept` tokens, and answer a `chat`."""
    from llama_cpp import Llama

    context, threads = max(map(len, request["rows"])) + 256 + request.get("new_tokens", 0), request["threads"]
    options = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": -1}
    logits, reply = [], dict[str, Any]()
    with closing(Llama(model, logits_all=True, verbose=True, **options)) as llama:
        for ids, kept in zip(request["rows"], request["kept"], strict=True):
            llama._logits_all = False  # the head is much of a small model's time
            llama.eval(ids[:-kept])
            llama._logits_all = True
            llama.eval(ids[-kept:])
            logits.append(llama.scores[len(ids) - kept : len(ids)].copy())
            llama.reset()
        if request.get("chat"):
            limit, written = request["new_tokens"], itertools.count()

            def end_at_limit(_: Any, scores: Any) -> Any:
                """Within an unfinished character, the binding ignores max_tokens until the context overflows."""
                if next(written) >= limit:
                    scores[llama.token_eos()] = scores.max() + 1
                return scores

            sampling: Any = {"temperature": 0, "max_tokens": limit, "logits_processor": [end_at_limit]}
            chat: Any = llama.create_chat_completion(request["chat"], **sampling)
            reply["answer"] = chat["choices"][0]["message"]["content"]
    np.save(folder / "logits.npy", np.concatenate(logits))
    return reply


def split(model: str, request: dict[str, Any], _: Path) -> dict[str, Any]:
    """The ids of a `text` and of `chats`, by llama-server's steps, and the `stops` that do not end generation."""
    import llama_cpp
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    with closing(llama_cpp.Llama(model, vocab_only=True, verbose=True)) as llama:
        vocab, text = llama._model.vocab, request["text"].encode()
        reply = {"a sample text": llama.tokenize(text, False, True), "a plain prompt": llama.tokenize(text, True, True)}
        reply["ignored_stops"] = [index for index in request["stops"] if not llama_cpp.llama_vocab_is_eog(vocab, index)]
        for name, (messages, tools) in request["chats"].items():
            eos, bos = map(llama._model.token_get_text, (llama.token_eos(), llama.token_bos()))
            for_tools = tools and llama.metadata.get("tokenizer.chat_template.tool_use")
            render: Any = Jinja2ChatFormatter(for_tools or llama.metadata["tokenizer.chat_template"], eos, bos)
            render.strftime_now = datetime.fromisoformat(request["now"]).strftime
            prompt = render(messages=messages, tools=tools, **request["switches"]).prompt
            prompt = prompt.removeprefix(bos * llama_cpp.llama_vocab_get_add_bos(vocab))
            reply[name] = llama.tokenize(prompt.encode(), True, True)
    return reply


def quantize(model: str, request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Do what llama-quantize does for each of the `file_types`, and return the type that each tensor gets.

    It writes `output` if there is one. `types` overrides the mix by tensor name.
    """
    import llama_cpp

    means = dict(np.load(folder / "imatrix.npz"))
    imatrix = [(name.encode(), np.ctypeslib.as_ctypes(each.reshape(-1)), each.size) for name, each in means.items()]
    overrides = [(f"^{re.escape(name)}$".encode(), kind) for name, kind in request["types"].items()]
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread, params.dry_run = request["threads"], not request["output"]
    params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(imatrix) + 1))(*imatrix) if imatrix else None
    params.tt_overrides = (llama_cpp.llama_model_tensor_override * (len(overrides) + 1))(*overrides)
    log: list[bytes] = []

    def keep(_: int, text: bytes, __: Any) -> None:
        log.append(text)
        sys.stderr.buffer.write(text)

    callback = llama_cpp.llama_log_callback(keep)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p(0))
    reply = {}
    for name, params.ftype in request["file_types"].items():
        if llama_cpp.llama_model_quantize(model.encode(), request["output"].encode(), ctypes.byref(params)):
            sys.exit(1)
        reply[name] = dict(re.findall(r"\] (\S+) +- \[.* MiB \((\w+)\)", b"".join(log).decode(errors="replace")))
        log.clear()
    return reply


if __name__ == "__main__":
    task, place = {"run": run, "split": split, "quantize": quantize}[sys.argv[1]], Path(sys.argv[3])
    result = task(sys.argv[2], json.loads((place / "request.json").read_bytes()), place)
    (place / "reply.json").write_text(json.dumps(result))
