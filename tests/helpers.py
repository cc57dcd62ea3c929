"""Tiny models, their data, and ways to run a job on them."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from jobs.__main__ import main
from jobs.qat.gguf import container
from jobs.qat.gguf.converter import find_layout
from jobs.qat.models import Student, Teacher
from shared.data.sources import SAMPLES
from shared.model.devices import Compute
from shared.model.loading import open_model
from shared.model.weights import open_weights

ROOT = Path(__file__).resolve().parent.parent
CPU = Compute(torch.device("cpu"), torch.float32)
# Two key heads with three value heads each: with equal counts, a reversed head order would go unnoticed.
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 1e4, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen35": ("qwen3_5_text", HYBRID),
}
_MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
# The further families that qat quantises. Each has what Llama's block does not.
GGUF_MODELS = MODELS | {
    "mistral": ("mistral", {}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {"pad_token_id": 0}),
    "gemma3": (
        "gemma3_text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 8,
            "query_pre_attn_scalar": 64,
            "tie_word_embeddings": True,
        },
    ),
    "granite": ("granite", _MULTIPLIERS),
    "granite4": (
        "granitemoehybrid",
        _MULTIPLIERS
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "position_embedding_type": "rope",
            "tie_word_embeddings": True,
        },
    ),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 4}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True}),
    "mixtral": ("mixtral", _EXPERTS),
}
# For whole runs, whose time goes into loops over columns and tiles. 64 is the narrowest that a ternary format holds.
NARROW = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
QUICK_QAT = {
    "layers": "0,1",
    "device": "cpu",
    "dtype": "fp32",
    "batch_tokens": 128,
    "block_tokens": 1024,
    "sensitivity_tokens": 256,
    "steps": 2,
    "eval_rows": 8,
    "validation_rows": 4,
    "other_rows": 0,
    "built_in_share": 0,
    "samples": 0,
}
QUICK_SFT = {"device": "cpu", "dtype": "fp32", "max_steps": 4, "batch_size": 6, "lr": 1e-3, "samples": 0}
QUICK_EVAL = {"device": "cpu", "dtype": "fp32", "max_new_tokens": 12}
QUICK_DRAFT = {
    "device": "cpu",
    "dtype": "fp32",
    "rows": 8,
    "eval_rows": 2,
    "max_new_tokens": 10,
    "eval_tokens": 10,
    "block_size": 4,
    "taps": "0,2",
    "anchors": 5,
    "max_steps": 6,
    "timed_prompts": 1,
    "min_acceptance": 1,
    "serve_with": "none",
}
QUICK_LIVE = {
    "data": SAMPLES / "facts.jsonl",
    "dtype": "fp32",
    "max_steps": 2,
    "lr": 3e-4,
    "rank": 8,
    "kl_rows": 1,
    "eval_rows": 1,
    "samples": 1,
    "sample_tokens": 2,
}
QUICK_BENCH = {
    "device": "cpu",
    "dtype": "fp32",
    "sinks": 2,
    "window": 8,
    "length": 96,
    "random_plans": 1,
    "prefix_lengths": 24,
    "batch_sizes": 2,
    "decode_steps": 3,
    "warmup": 0,
    "repeats": 2,
}


def narrow(name):
    hybrid = {"head_dim": 64, "num_attention_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    return NARROW | (hybrid if name == "qwen35" else {})


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flip_a_byte(path):
    """Within the last tensor of a safetensors file."""
    content = bytearray(path.read_bytes())
    content[-2] ^= 0x40
    path.write_bytes(content)


def planting(check, *values, **options):
    """The parameters of a test that plants this check's fault. The check is the first of them."""
    return pytest.param(check, *values, marks=pytest.mark.plants(check), **options)


def in_release(*cases):
    """Further cases of a quick test, for `make test-release`."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.release) for case in cases]


def token_rows(count=120, vocabulary=32, seed=0):
    draw = random.Random(seed)
    ids = lambda length: [draw.randrange(3, vocabulary) for _ in range(length)]  # noqa: E731
    return [{"prompt": ids(draw.randint(4, 8)), "answer": ids(draw.randint(16, 24))} for _ in range(count)]


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]


def strop(job, **settings):
    return main([job, *flags(**settings)])


def start_strop(job, **settings):
    command = [sys.executable, "-m", "jobs", job, *flags(**settings)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def ranks_of(process):
    ranks = [child for child in psutil.Process(process.pid).children() if "RANK" in child.environ()]
    return sorted(ranks, key=lambda rank: int(rank.environ()["RANK"]))


@contextmanager
def closed_port():
    """A port on loopback that is held and answers nothing. Once the block ends, it is free to listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def signal_at(monkeypatch, owner, name, call, number):
    """Raise a signal in the given call of a function. Returns the list of its calls so far."""
    original, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(name)
        if len(calls) == call:
            signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(folder, stage="train"):
    entries = lines_of(folder / "metrics.jsonl")
    return [[entry["loss"], entry.get("gradient_norm", 0)] for entry in entries if entry["stage"] == stage]


def assert_same_training(first, second):
    for stage in ("train", "eval"):
        torch.testing.assert_close(
            torch.tensor(logged(first, stage)), torch.tensor(logged(second, stage)), rtol=1e-4, atol=0
        )
    actual, expected = (load_file(folder / "model/model.safetensors") for folder in (first, second))
    # Adam turns rounding noise in a gradient near zero into a whole step, so a few weights may differ.
    assert all((actual[name] - expected[name]).abs().mean() < 1e-6 for name in expected)


def saved_step(folder):
    progress = folder / "checkpoint/progress.json"
    return json.loads(progress.read_text())["progress"]["step"] if progress.exists() else 0


def statuses(folder):
    return {check["name"]: check["status"] for check in report_of(folder)["checks"]}


def not_passed(folder):
    return {name for name, status in statuses(folder).items() if status != "passed"}


def failed_checks(folder):
    return {name for name, status in statuses(folder).items() if status == "failed"}


def open_teacher(model, compute=CPU):
    source = open_model(str(model))
    return Teacher(source, open_weights(source), find_layout(source, with_vocabulary=False), compute)


def open_student(path, model):
    source = open_model(str(model))
    return Student(container.read(path), source.config, find_layout(source, with_vocabulary=False), CPU)


@torch.no_grad()
def logits_of(network, ids):
    return network.logits(network.final_states(torch.tensor(ids)))


def rewrite(source, target, metadata=(), tensors=()):
    """A copy of a GGUF file with some metadata values or tensors replaced. None removes one."""
    file = container.read(source)
    keys = file.metadata | {
        key: None if item is None else container.value(item) for key, item in dict(metadata).items()
    }
    packed = {name: item for name, item in (file.tensors | dict(tensors)).items() if item is not None}
    keys = {key: item for key, item in keys.items() if item is not None}
    container.write(target, keys, {name: item.spec for name, item in packed.items()}, lambda name: [packed[name].data])
    return target


def make(*arguments, **environment):
    """Run make as from a shell, though the tests themselves may run under make."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    command = ["make", "--no-print-directory", f"VENV={sys.prefix}", "--old-file", f"{sys.prefix}/.jobs"]
    command += ["--old-file", f"{sys.prefix}/.launcher", *arguments]
    return subprocess.run(command, cwd=ROOT, env=clean | environment, capture_output=True, text=True)
