"""Runs a GGUF file in llama.cpp. It is a process of its own because llama.cpp aborts on a bad file.

Usage: llama_cpp_probe.py MODEL FOLDER. It reads FOLDER/request.json and writes logits.npy and reply.json there.
"""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np


def probe(model: Path, request: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    from llama_cpp import Llama

    context = max(len(ids) for ids in request["rows"]) + 256
    threads = request["threads"]
    options = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": -1}
    with closing(Llama(str(model), logits_all=True, verbose=True, **options)) as llama:
        logits = []
        for ids in request["rows"]:
            llama.reset()
            llama.eval(ids)
            logits.append(llama.scores[: len(ids)].copy())
        reply = {}
        if text := request.get("text"):
            reply["ids"] = llama.tokenize(text.encode(), add_bos=False, special=True)
        if question := request.get("question"):
            llama.reset()
            messages: Any = [{"role": "user", "content": question}]
            chat: Any = llama.create_chat_completion(messages, temperature=0, max_tokens=request["new_tokens"])
            reply["answer"] = chat["choices"][0]["message"]["content"]
    return np.concatenate(logits), reply


def main(model: Path, folder: Path) -> None:
    logits, reply = probe(model, json.loads((folder / "request.json").read_bytes()))
    np.save(folder / "logits.npy", logits)
    (folder / "reply.json").write_text(json.dumps(reply))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
