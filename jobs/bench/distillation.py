"""Distillation from the dense model, on text with pass keys in it. It trains DuoAttention's gates, and heals a plan.

Healing trains a LoRA adapter (Hu et al., 2021) on the attention of the layers that have local heads, and merges it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jobs.bench.attention import Attend, hidden_states, uncached_attention, use_split_attention
from jobs.bench.data import Data
from jobs.bench.model import ModelLoader, load_text_model
from jobs.bench.plan import Plan
from jobs.bench.served import declare_windows
from jobs.bench.settings import BenchSettings
from shared.data.examples import Example
from shared.errors import InputError
from shared.logs import logger
from shared.model.devices import Compute
from shared.model.losses import kl_divergence
from shared.model.packing import Packed, one_by_one, pack
from shared.model.saving import save_model
from shared.model.tuning import compile_modules, tokenwise_modules
from shared.run.checkpoints import discard_if_damaged, record_checksum
from shared.run.run import Run
from shared.training.checkpoints import best_weights, read_progress
from shared.training.loop import Task, Trainer, train
from shared.training.settings import TrainingSettings

_VALIDATION_ROWS = 2
_KEY_WEIGHT = 0.25  # of the mean KL on pass keys, beside that on text
_GATE_PENALTY = 0.2  # on the mean gate


class DistillationLoss(nn.Module):
    """KL(teacher || student). The student attends by `attend`, and the teacher is the same model attending densely."""

    def __init__(self, model: Any, compute: Compute, dense: Plan, attend: Attend, gates: Tensor | None = None) -> None:
        super().__init__()
        self.model, self.compute, self.window, self.attend, self.gates = model, compute, dense.window, attend, gates
        self.attend_densely = uncached_attention(dense, compute.device)
        self.as_teacher: Callable[[], AbstractContextManager[Any]] = nullcontext

    def forward(self, row: Packed) -> Tensor:
        if self.gates is not None:
            self.gates.detach().clamp_(0, 1)
        with self.compute.autocast():
            with torch.no_grad(), self.as_teacher():
                teacher = hidden_states(self.model, row.ids, self.attend_densely)[0]
            student = hidden_states(self.model, row.ids, self.attend)[0]
        # Within the first window the two attentions are the same, and every second token of the rest is enough.
        text = torch.arange(self.window, len(student), 2, device=student.device)
        head = self.model.lm_head.weight
        text_kl, key_kl = (kl_divergence(student[at], head, teacher[at], head).mean() for at in (text, row.scored))
        penalty = 0 if self.gates is None else _GATE_PENALTY * self.gates.mean()
        return (text_kl + _KEY_WEIGHT * key_kl + penalty) * len(row.scored)  # the loop divides by these tokens


def load_student(models: ModelLoader, recompute: bool) -> Any:
    """A frozen copy of --model as it is stored. The trainer moves and casts it."""
    models.unload()
    model = load_text_model(models.folder, models.trust_remote_code).requires_grad_(False)
    use_split_attention(model)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def sub_run(run: Run, name: str) -> Run:
    """A folder within the run's checkpoint, so that each training has a checkpoint and a log of its own."""
    return replace(run, folder=run.checkpoint / name)


def distill(
    name: str, loss: DistillationLoss, steps: int, lr: float, seed: int, data: Data, run: Run
) -> dict[str, Tensor]:
    """Train on one row a step, and return the trained parameters that did best on validation rows."""

    def examples(ids: list[int], count: int, label: str) -> list[Example]:
        rows = data.rows(ids, count, data.train_length)
        return [data.with_pass_keys(row, f"{label} {seed} {number}") for number, row in enumerate(rows)]

    run = sub_run(run, name)
    run.checkpoint.mkdir(parents=True, exist_ok=True)
    progress = read_progress(run.checkpoint)
    if not progress.finished:
        # Constructed, so that STROP_ variables meant for the job do not reach it.
        settings = TrainingSettings.model_construct(
            max_steps=steps, lr=lr, warmup=0.05, batch_size=1, eval_every=max(25, steps // 4), save_minutes=2, seed=seed
        )
        split = min(_VALIDATION_ROWS * data.train_length, len(data.train) // 2)
        rows = examples(data.train[split:], steps, name)
        validation = examples(data.train[:split], _VALIDATION_ROWS, "validation")
        compile_modules(tokenwise_modules(loss), loss.compute.device)
        task = Task(loss, [], one_by_one, partial(pack, device=loss.compute.device))
        train(Trainer(task, settings, loss.compute), rows, validation, progress, run)
    if progress.best_loss is None:
        raise InputError(f"The loss of {name} is not finite by step {progress.step}. Lower --heal-lr.")
    return dict(best_weights(run.checkpoint, progress))


def heal(
    name: str, plan: Plan, share: float, settings: BenchSettings, models: ModelLoader, data: Data, run: Run
) -> Path:
    """Return the folder of the plan's healed model, which is trained unless an earlier attempt has saved it."""
    folder = run.checkpoint / f"model-{name}"
    discard_if_damaged(folder)
    if (folder / "plan.json").exists():
        return folder
    model = _healed(name, plan, settings, models, data, run) if settings.heal_steps else load_student(models, False)
    use_split_attention(model, False)
    save_model(model, data.source.tokenizer, folder)
    if settings.granularity == "layer":
        declare_windows(folder, plan)
    plan.write(folder / "plan.json", share)  # last, so that it marks the folder as whole
    record_checksum(folder)
    return folder


def _healed(name: str, plan: Plan, settings: BenchSettings, models: ModelLoader, data: Data, run: Run) -> Any:
    logger.info(f"Healing {name}")
    adapted = _with_lora(load_student(models, settings.recompute), plan, settings.heal_rank, settings.seed)
    attend = uncached_attention(plan, models.compute.device)
    loss = DistillationLoss(adapted.get_base_model(), models.compute, data.dense, attend)
    loss.as_teacher = adapted.disable_adapter
    steps = settings.heal_steps or 0
    weights = distill(f"heal-{name}", loss, steps, settings.heal_lr, settings.seed, data, run)

    # The model is loaded again, because training has cast its frozen weights.
    adapted = _with_lora(load_student(models, settings.recompute), plan, settings.heal_rank, settings.seed)
    named = {key.removeprefix("model."): weight for key, weight in weights.items()}
    adapted.get_base_model().load_state_dict(named, strict=False)
    return adapted.merge_and_unload()


def _with_lora(model: Any, plan: Plan, rank: int, seed: int) -> Any:
    import peft

    torch.manual_seed(seed)
    layers = "|".join(map(str, plan.windowed_layers))
    targets = rf".*\.layers\.({layers})\.self_attn\.\w+_proj"
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets))
