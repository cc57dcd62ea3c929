"""Makes SGLang write a prompt's hidden states to a file in STROP_STATES_DIR, as bf16, and not into its reply as JSON.

The file has the request's id as its name. It needs only torch.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

SWITCH, REQUEST_PREFIX = "STROP_STATES_DIR", "strop"
_HOOKED = "sglang.srt.managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"


def _write_states(original: Callable[..., int], processor: Any, **given: Any) -> int:
    """Stands in for `_append_prefill_hidden_states`, and returns where the next request's rows begin."""
    request, start = given["req"], given["hidden_state_offset"]
    if not (given["capture_hidden_mode"].is_full() and re.fullmatch(f"{REQUEST_PREFIX}[0-9a-f]+", request.rid)):
        return original(processor, **given)
    end, is_first_rank = start + given["extend_input_len"], not torch.distributed.get_rank()
    if given.get("store", True) and is_first_rank:  # every rank of a spread model has all the states
        states = given["logits_output"].hidden_states[start:end].to("cpu", torch.bfloat16).contiguous()
        Path(os.environ[SWITCH], request.rid).write_bytes(states.view(torch.uint8).numpy().data)
    return int(end)


def register() -> None:
    if os.environ.get(SWITCH):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"{_HOOKED}._append_prefill_hidden_states", _write_states, HookType.AROUND)
