"""Hidden states from a real SGLang: as JSON, and through draft's plugin. Usage: python -m benchmarks.draft_states.

The model is random. Its states are as wide as Kimi's, and its layers are thin, so that its own pass hides little.
"""

import statistics
import time
from collections import defaultdict
from functools import partial

import torch

from jobs.draft.plugin.strop_states import SWITCH
from jobs.draft.settings import DraftSettings
from jobs.draft.target import PLUGIN, SHARED_MEMORY, sglang_states, tap_arguments
from shared.engines.client import connect
from shared.engines.server import start_engine
from shared.files import temporary_folder
from shared.model.loading import load_model, open_model
from shared.model.tiny import save_tiny_model

TAPS, HIDDEN, TOKENS, REPEATS = list(range(6)), 7168, 256, 5
SIZES = {"intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}


def main() -> None:
    settings, ids, seconds = DraftSettings(), list(range(3, 3 + TOKENS)), defaultdict(list)
    with temporary_folder() as folder, temporary_folder(SHARED_MEMORY) as shared:
        source = open_model(str(save_tiny_model(folder, "llama", hidden_size=HIDDEN, num_hidden_layers=8, **SIZES)))
        layers = load_model(folder, False)(torch.tensor([ids]), output_hidden_states=True).hidden_states
        wanted = torch.cat([layers[tap + 1][0] for tap in TAPS], -1)
        device, flags = "cuda" if torch.cuda.is_available() else "cpu", [*tap_arguments(TAPS), "--dtype", "float32"]
        environment = {SWITCH: str(shared), "PYTHONPATH": str(PLUGIN)}
        with start_engine("sglang", source, device, settings, folder / "log", flags, environment) as server:
            client = connect(settings, server.url, server.key_file)
            ways = {
                "none": partial(client.post, "/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}),
                "JSON": partial(sglang_states, client, None, TAPS, HIDDEN, 0, ids),
                "binary": partial(sglang_states, client, shared, TAPS, HIDDEN, 0, ids),
            }
            states = {}
            for name, request in [*ways.items()] * (1 + REPEATS):
                began = time.perf_counter()
                states[name] = request()
                seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    print(f"{wanted.numel():,} numbers; medians of {REPEATS}. A request without states takes {medians['none']:.3f} s")
    for name in ("JSON", "binary"):
        error, more = (states[name] - wanted).norm() / wanted.norm(), medians[name] - medians["none"]
        print(f"{name:<8}{medians[name]:.3f} s, which is {more:.3f} s more; {error:.2g} from transformers' states")


if __name__ == "__main__":
    with torch.no_grad():
        main()
