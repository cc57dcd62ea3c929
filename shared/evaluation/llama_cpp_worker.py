"""Answers requests about one GGUF file in llama.cpp. It is a process of its own, as llama.cpp aborts on a bad file.

Usage: llama_cpp_worker.py MODEL THREADS GPU_LAYERS. Each line of stdin names a task with its arguments. Each value that
the task yields is a line of stdout, and null ends them.
"""

import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

_BATCH_TOKENS = 256  # the logits of this many are held at once
_CONTROL = 1 << 3 | 1 << 4  # llama_token_attr: control and user-defined

Token = tuple[int, int, int, bool]  # its sequence, its position, its id, and whether its logits are wanted


class Worker:
    def __init__(self, path: str, threads: int, gpu_layers: int) -> None:
        import llama_cpp

        self.llama, self.threads = llama_cpp, threads
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        self.model = llama_cpp._internals.LlamaModel(path_model=path, params=params)
        self.batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self.size = self.model.n_vocab()

    def describe(self) -> Iterator[dict[str, Any]]:
        model, buffer, pieces = self.model, ctypes.create_string_buffer(2**16), []
        for token in range(self.size):
            length = self.llama.llama_token_to_piece(model.vocab, token, buffer, len(buffer), 0, True)
            pieces.append(ctypes.string_at(buffer, max(0, length)).decode("latin-1"))
        yield {
            "metadata": model.metadata(),
            "pieces": pieces,
            "specials": [token for token in range(self.size) if model.token_get_attr(token) & _CONTROL],
            "stop_ids": [token for token in range(self.size) if self.llama.llama_vocab_is_eog(model.vocab, token)],
            "bos": model.token_bos(),
            "eos": model.token_eos(),
            "adds_bos": model.add_bos_token(),
            "context": model.n_ctx_train(),
            "has_gpu": self.llama.llama_supports_gpu_offload(),
        }

    def tokenize(self, text: str) -> Iterator[list[int]]:
        yield self.model.tokenize(text.encode(), False, True)

    def _decode(self, context: Any, tokens: list[Token]) -> Iterator[tuple[Token, Any]]:
        """Yield each token that asks for logits, with those. They last until the next is yielded."""
        batch = self.batch
        for start in range(0, len(tokens), _BATCH_TOKENS):
            part = tokens[start : start + _BATCH_TOKENS]
            batch.n_tokens = len(part)
            for at, token in enumerate(part):
                batch.seq_id[at][0], batch.pos[at], batch.token[at], batch.logits[at] = token
                batch.n_seq_id[at] = 1
            if self.llama.llama_decode(context.ctx, batch):
                raise RuntimeError("error: llama_decode failed")
            for at, token in enumerate(part):
                if token[3]:
                    yield token, np.ctypeslib.as_array(context.get_logits_ith(at), (self.size,))

    @contextmanager
    def _prefilled(self, prompts: list[list[int]], new_tokens: int) -> Iterator[Any]:
        """A context with each prompt but its last token. What all begin with, such as the tools, is computed once."""
        shared = os.path.commonprefix([prompt[:-1] for prompt in prompts])
        params = self.llama.llama_context_default_params()
        params.n_ctx = len(shared) + sum(len(prompt) - len(shared) for prompt in prompts) + new_tokens + _BATCH_TOKENS
        params.n_batch = params.n_ubatch = _BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self.threads
        params.n_seq_max, params.kv_unified = len(prompts), True
        with closing(self.llama._internals.LlamaContext(model=self.model, params=params)) as context:
            list(self._decode(context, [(0, at, token, False) for at, token in enumerate(shared)]))
            for sequence in range(1, len(prompts)) if shared else ():
                context.kv_cache_seq_cp(0, sequence, -1, -1)
            own = ((n, at, ids[at], False) for n, ids in enumerate(prompts) for at in range(len(shared), len(ids) - 1))
            list(self._decode(context, list(own)))
            yield context

    def generate(self, prompts: list[list[int]], room: int, stop_ids: list[int], temperature: float) -> Iterator[Any]:
        """Yield the [sequence, id] pairs of each step."""
        tokens, random = [(n, len(ids) - 1, ids[-1], True) for n, ids in enumerate(prompts)], np.random.default_rng()
        with self._prefilled(prompts, room * len(prompts)) as context:
            for _ in range(room):
                chosen = []
                for (sequence, position, *_), logits in self._decode(context, tokens):
                    noise = temperature * random.gumbel(size=self.size) if temperature else 0
                    chosen.append((sequence, position + 1, int((logits + noise).argmax()), True))
                yield [[sequence, token] for sequence, _, token, _ in chosen]
                tokens = [each for each in chosen if each[2] not in stop_ids]
                if not tokens:
                    return

    def score(self, prompts: list[list[int]], answers: list[list[int]], kept: list[int], file: str) -> Iterator[Any]:
        """Yield the answers' summed losses, and save the log-probabilities of the first `kept` tokens of each."""
        rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        tokens = [
            (n, at, ids[at], True) for n, ids in enumerate(rows) for at in range(len(prompts[n]) - 1, len(ids) - 1)
        ]
        losses, saved = [0.0] * len(rows), []
        with self._prefilled(prompts, len(tokens)) as context:
            for (sequence, position, *_), logits in self._decode(context, tokens):
                shifted = logits - logits.max()
                logprobs = shifted - np.log(np.exp(shifted).sum())
                losses[sequence] -= float(logprobs[rows[sequence][position + 1]])
                if position + 1 - len(prompts[sequence]) < kept[sequence]:
                    saved.append(logprobs)
        np.save(file, np.array(saved, np.float32).reshape(-1, self.size))
        yield losses


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever llama.cpp prints goes to the log
    worker = Worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    for line in sys.stdin:
        request = json.loads(line)
        for value in getattr(worker, request.pop("task"))(**request):
            print(json.dumps(value), file=replies, flush=True)
        print("null", file=replies, flush=True)
