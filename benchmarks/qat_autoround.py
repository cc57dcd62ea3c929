"""AutoRound's GGUF of a model, as it recommends for that format: on calibration rows, without tuning steps.

Usage: python -m benchmarks.qat_autoround MODEL SCHEME CALIBRATION.jsonl FOLDER, with the peers on the path.
"""

import json
import os
import sys
from pathlib import Path

from shared.engines.converter import install


def main(model: str, scheme: str, calibration: str, folder: str) -> None:
    os.environ["LLAMA_CPP_ROOT"] = str(install())  # or it downloads a converter
    sys.path.insert(0, str(install() / "gguf-py"))
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [json.loads(line)["text"] for line in Path(calibration).read_text().splitlines()]
    ids = torch.tensor([token for text in texts for token in tokenizer.encode(text)])
    rows = list(ids[: len(ids) // 256 * 256].view(-1, 1, 256))
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    options = {"dataset": rows, "nsamples": len(rows), "seqlen": 256, "iters": 0, "device_map": "cpu", "amp": False}
    peer = AutoRound(network, scheme=f"GGUF:{scheme}", tokenizer=tokenizer, **options)
    peer.quantize_and_save(folder, format=f"gguf:{scheme.lower()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
