"""Greedy speculative decoding in libllama, as `common/speculative.cpp` drives it. It imports nothing of Strop's.

Usage: llama_cpp_worker.py TARGET DRAFTER THREADS GPU_LAYERS CONTEXT CACHE_TYPE MOST_DRAFTED. Each line of stdin is a
request for `decode`, and gets a line of stdout.
"""

import ctypes
import json
import os
import sys
import time
from typing import Any

import llama_cpp as llama
import numpy as np

_BATCH_TOKENS = 512


class Context:
    context: Any

    def __init__(self, path: str, options: list[int], target: "Context | None" = None) -> None:
        threads, gpu_layers, size, cache_type, most_drafted = options
        loading, params = llama.llama_model_default_params(), llama.llama_context_default_params()
        loading.n_gpu_layers = gpu_layers
        self.model = llama.llama_model_load_from_file(path.encode(), loading)
        params.n_ctx, params.n_batch, params.n_ubatch = size, _BATCH_TOKENS, _BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = cache_type
        if cache_type == llama.GGML_TYPE_F32:  # its flash attention rounds to 16 bits
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.n_rs_seq = 0 if target else most_drafted  # lets a hybrid target take tokens back
        params.ctx_other = target and target.context
        self.context = self.model and llama.llama_init_from_model(self.model, params)
        if not self.context:
            sys.exit(f"error: {path} does not load")
        self.memory, self.vocabulary = llama.llama_get_memory(self.context), llama.llama_model_get_vocab(self.model)
        self.width, self._tokens = llama.llama_model_n_embd(self.model), llama.llama_batch_init(_BATCH_TOKENS, 0, 1)

    def run(self, ids: list[int], start: int, outputs: int) -> None:
        """Compute the logits of the last `outputs` of them."""
        for at, token in enumerate(ids):
            self._tokens.token[at] = token
        self.decode(self._tokens, len(ids), start, outputs)

    def decode(self, batch: Any, count: int, start: int, outputs: int) -> None:
        batch.n_tokens = count
        for at in range(count):
            batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = start + at, 1, 0
            batch.logits[at] = at >= count - outputs
        if llama.llama_decode(self.context, batch):
            sys.exit("error: llama_decode failed")

    def logits(self, rows: int) -> Any:
        shape = rows, llama.llama_vocab_n_tokens(self.vocabulary)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), shape)

    def forget_from(self, position: int) -> None:
        if not llama.llama_memory_seq_rm(self.memory, 0, position, -1):
            sys.exit("error: this target's cache cannot take tokens back")


class Drafter(Context):
    def __init__(self, path: str, options: list[int], target: Context) -> None:
        super().__init__(path, options, target)
        self._target, self._top_k = target, llama.llama_model_dflash_selector_top_k(self.model)
        self.taps = llama.llama_model_target_layer_ids(self.model)[: llama.llama_model_target_layer_ids_n(self.model)]
        self.states = llama.llama_batch_init(_BATCH_TOKENS, len(self.taps) * self.width, 1)
        causal = ctypes.create_string_buffer(8)
        llama.llama_model_meta_val_str(self.model, b"dflash.attention.causal", causal, len(causal))
        llama.llama_set_causal_attn(self.context, causal.value == b"true")
        llama.llama_set_embeddings_nextn(self.context, True, not self._top_k)

    def read_states(self, count: int, start: int) -> None:
        """Take the first `count` rows of the target's last pass into the context."""
        states = np.ctypeslib.as_array(self.states.embd, (count, len(self.taps), self.width))
        for at, tap in enumerate(self.taps):
            rows = llama.llama_get_embeddings_layer_inp(self._target.context, tap)
            if not rows:
                sys.exit("error: llama.cpp takes no hidden states from this architecture")
            states[:, at] = np.ctypeslib.as_array(rows, (count, self.width))
        self.decode(self.states, count, start, 0)

    def draft(self, ids: list[int], size: int) -> tuple[list[int], list[float]]:
        """The tokens, and the logit that each was chosen by."""
        block = [ids[-1], *[llama.llama_vocab_mask(self.vocabulary)] * size]
        self.run(block, len(ids) - 1, 0 if self._top_k else len(block))  # with fewer outputs the rows would shift
        self.forget_from(len(ids) - 1)
        if self._top_k:
            return self._walk_lattice(len(block))
        logits = self.logits(len(block))[1:]
        tokens = logits.argmax(1)
        return tokens.tolist(), logits[range(size), tokens].tolist()

    def _walk_lattice(self, slots: int) -> tuple[list[int], list[float]]:
        """DFlash 2 gives each slot's k candidates, and their scores after each candidate of the slot before."""
        k, chosen, tokens, logits = self._top_k, 0, [], []
        for row in np.ctypeslib.as_array(llama.llama_get_embeddings_nextn(self.context), (slots, self.width))[1:]:
            scores = row[k : k + k * k].reshape(k, k)[chosen]
            chosen = int(scores.argmax())
            tokens.append(int(row[chosen]))
            logits.append(float(scores[chosen]))
        return tokens, logits


def ngram_simple(ids: list[int], match: int, size: int) -> list[int]:
    """llama.cpp's prompt lookup, which lies outside libllama: what followed the last `match` tokens before."""
    for start in range(len(ids) - match - 2, 0, -1) if len(ids) > match + size + 2 else ():
        if ids[start] == ids[-match] and ids[start : start + match] == ids[-match:]:
            following = ids[start + match : -1][:size]
            return following if len(following) >= match else []
    return []


def decode(
    target: Context,
    drafter: Drafter,
    method: str,
    size: int,
    match: int,
    prompt: list[int],
    room: int,
    stop_ids: list[int],
) -> dict[str, Any]:
    drafts, is_drafting = [], method == "drafter"
    for tap in drafter.taps:
        llama.llama_set_embeddings_layer_inp(target.context, tap, is_drafting)
    for each in (target, drafter):
        llama.llama_memory_clear(each.memory, True)
    began = time.perf_counter()
    for start in range(0, len(prompt), _BATCH_TOKENS):
        part = prompt[start : start + _BATCH_TOKENS]
        target.run(part, start, 1)
        if is_drafting:
            drafter.read_states(len(part), start)
    ids = prompt + target.logits(1).argmax(1).tolist()
    while (left := len(prompt) + room - len(ids)) and ids[-1] not in stop_ids:
        draft, logits = (
            drafter.draft(ids, size) if is_drafting else (ngram_simple(ids, match, size) if size else [], [])
        )
        drafts.append((len(ids) - 1, draft, logits))
        start, draft = len(ids) - 1, draft[: left - 1]
        target.run([ids[-1], *draft], start, len(draft) + 1)
        for token, drafted in zip(target.logits(len(draft) + 1).argmax(1).tolist(), [*draft, None], strict=True):
            ids.append(token)
            if token != drafted or token in stop_ids:
                break
        target.forget_from(len(ids) - 1)
        if is_drafting:
            drafter.read_states(len(ids) - 1 - start, start)
    return {
        "answer": ids[len(prompt) :],
        "rounds": len(drafts),
        "seconds": time.perf_counter() - began,
        "drafts": drafts,
    }


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever llama.cpp prints goes to the log
    llama.llama_backend_init()
    target = Context(sys.argv[1], list(map(int, sys.argv[3:])))
    drafter = Drafter(sys.argv[2], list(map(int, sys.argv[3:])), target)
    print(json.dumps({"has_gpu": llama.llama_supports_gpu_offload()}), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(decode(target, drafter, **json.loads(line))), file=replies, flush=True)
