"""One epoch by one peer, for sft_speed.py. Usage: sft_peers PEER MODEL ROWS DTYPE RESULT."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

BATCH, LR = 8, 1e-4
# Rows in a pass and passes in a step. Four packs of 512 tokens hold about as much as eight rows.
PEERS = {"trainer-8x1": (8, 1), "trainer-1x8": (1, 8), "trl-1x8": (1, 8), "trl-packed": (1, 4)}


class StepClock(transformers.TrainerCallback):  # type: ignore[misc]
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds -= self._now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += self._now()

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def main(peer: str, name: str, rows: str, dtype: str, result: str) -> None:
    records = [json.loads(line) for line in Path(rows).read_text().splitlines()]
    labelled = [
        {"input_ids": each["prompt"] + each["answer"], "labels": [-100] * len(each["prompt"]) + each["answer"]}
        for each in records
    ]
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(name), StepClock()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    parts = {"model": model, "train_dataset": datasets.Dataset.from_list(labelled), "callbacks": [clock]}
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "output_dir": folder,
            "per_device_train_batch_size": PEERS[peer][0],
            "gradient_accumulation_steps": PEERS[peer][1],
            "num_train_epochs": 1,
            "learning_rate": LR,
            "optim": "adamw_torch_fused",
            "bf16": dtype == "bf16",
            "use_cpu": not torch.cuda.is_available(),
            "gradient_checkpointing": False,  # TRL's default has it on, which is slower
            "save_strategy": "no",
            "report_to": "none",
        }
        if peer.startswith("trl"):
            import trl

            config = trl.SFTConfig(**options, packing=peer == "trl-packed", max_length=512)
            trl.SFTTrainer(**parts, args=config, processing_class=tokenizer).train()
        else:
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            transformers.Trainer(
                **parts, args=transformers.TrainingArguments(**options), data_collator=collator
            ).train()
    trained = sum(len(each["answer"]) for each in records)
    metrics = {"trained_tokens": trained, "trained_tokens_per_second": trained / clock.seconds}
    Path(result).write_text(json.dumps({"metrics": metrics}))


if __name__ == "__main__":
    main(*sys.argv[1:])
