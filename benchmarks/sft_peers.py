"""One epoch by one peer, for sft_speed.py. Usage: sft_peers MODE PEER MODEL ROWS DTYPE RESULT."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers

BATCH, LR, RANK = 8, 1e-4, 16
# Rows in a pass and passes in a step. Four packs of 512 tokens hold about as much as eight rows.
PEERS = {"trainer-1x8": (1, 8), "trl-1x8": (1, 8), "trl-packed": (1, 4), "trl-8x1": (8, 1)}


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


def dpo_trainer(**parts: Any) -> Any:
    """TRL's, for rows that are token ids already."""
    import trl

    return type("Tokenised", (trl.DPOTrainer,), {"_prepare_dataset": lambda _, dataset, *__: dataset})(**parts)


def _load(name: str, mode: str, dtype: str) -> Any:
    computed = torch.bfloat16 if dtype == "bf16" else torch.float32
    options: dict[str, Any] = {"dtype": computed if "lora" in mode else torch.float32}
    if mode == "qlora":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=computed,
        )
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def main(mode: str, peer: str, name: str, path: str, dtype: str, result: str) -> None:
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    if mode == "dpo":
        rows = [{f"{key}_ids": ids for key, ids in each.items()} for each in records]
    else:
        pairs = ((each["prompt"], each["answer"]) for each in records)
        rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]
    tokenizer, clock, model = transformers.AutoTokenizer.from_pretrained(name), StepClock(), _load(name, mode, dtype)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    parts = {"model": model, "train_dataset": datasets.Dataset.from_list(rows), "callbacks": [clock]}
    if "lora" in mode:
        parts["peft_config"] = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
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
            "gradient_checkpointing": False,  # which is slower
            "save_strategy": "no",
            "report_to": "none",
        }
        if peer.startswith("trainer"):
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            trainer = transformers.Trainer(
                **parts, args=transformers.TrainingArguments(**options), data_collator=collator
            )
        else:
            import trl

            parts["processing_class"] = tokenizer
            if mode == "dpo":  # the reference's passes are within its steps, as they are in sft's time
                trainer = dpo_trainer(**parts, ref_model=_load(name, mode, dtype), args=trl.DPOConfig(**options))
            else:
                config = trl.SFTConfig(**options, packing=peer == "trl-packed", max_length=512)
                trainer = trl.SFTTrainer(**parts, args=config)
        trainer.train()
    trained = sum(len(ids) for each in records for key, ids in each.items() if key != "prompt")
    metrics = {"trained_tokens": trained, "trained_tokens_per_second": trained / clock.seconds}
    Path(result).write_text(json.dumps({"metrics": metrics}))


if __name__ == "__main__":
    main(*sys.argv[1:])
