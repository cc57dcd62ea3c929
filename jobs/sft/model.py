"""Loading the model to be trained, and saving it once it is."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.sft.data import RowEncoder
from jobs.sft.lora import add_lora, continue_adapter, tokens_of_adapter
from jobs.sft.merge import cast, merged_weights
from jobs.sft.quantised import bits_of, load_quantised
from jobs.sft.settings import ADAPTER, MODEL, SftSettings
from shared.errors import InputError
from shared.files import read_json_or_empty, remove, write_json
from shared.logs import logger
from shared.model.adapters import needs_whole_model
from shared.model.devices import Compute
from shared.model.loading import ModelSource, is_quantised, load_model
from shared.model.saving import save_model

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# SmolLM2's chat tokens have a cosine of 0.9998 to another row in the base model, and still 0.992 once they are learnt.
_UNTRAINED_NORM, _UNTRAINED_LIKENESS = 0.1, 0.999


@dataclass(frozen=True)
class SpecialTokens:
    untrained: list[int]  # those that the data uses and the model has never learnt
    stop_ids: list[int]  # those that the tuned model will stop at
    known_stop: int | None  # the token with which the model ends a text now


def load_original(source: ModelSource, settings: SftSettings, whole: bool) -> Any:
    """The model as it is stored, on the host. Its weights stay mapped."""
    if is_quantised(source.config):
        return load_quantised(source.folder, settings, Compute(torch.device("cpu"), _stored_dtype(source)), whole)
    return load_model(source.folder, settings.trust_remote_code, whole)


def _stored_dtype(source: ModelSource) -> torch.dtype:
    return source.config.dtype or torch.bfloat16


def find_special_tokens(
    source: ModelSource, encoder: RowEncoder, settings: SftSettings, earlier: Path | None
) -> SpecialTokens:
    tokenizer, endings = encoder.tokenizer, [token for token, _ in encoder.answer_endings.most_common()]
    known = source.stop_ids if tokenizer is source.tokenizer else [tokenizer.eos_token_id]
    stop_ids = [token for token in dict.fromkeys([*endings, *known]) if token is not None]
    model = load_original(source, settings, whole=True)  # as the export will
    untrained = untrained_tokens(model, getattr(tokenizer, "added_tokens_decoder", ()), encoder.used_tokens)
    untrained = sorted(set(untrained) - tokens_of_adapter(earlier)) if earlier else untrained
    if untrained:
        said = f"The model has never learnt {' '.join(tokenizer.convert_ids_to_tokens(untrained))}"
        if earlier:
            raise InputError(f"{said}, and --adapter does not train them. Use its own template, or start a new one.")
        if settings.reads_pairs:
            raise InputError(f"{said}, so it is no reference for --loss dpo. Tune it without that loss first.")
        logger.info(f"{said}, so their rows get a new start and are trained.")
    return SpecialTokens(untrained, stop_ids, next(iter(known), None))


@torch.no_grad()
def untrained_tokens(model: Any, added: Iterable[int], used: Iterable[int]) -> list[int]:
    """The added tokens in use that pre-training never saw. Their embeddings are near zero, or have drifted together."""
    table = model.get_input_embeddings().weight
    added = sorted(token for token in added if token < len(table))
    rows = table[added].float()
    tiny = rows.norm(dim=1) < _UNTRAINED_NORM * table[:: max(1, len(table) // 1000)].float().norm(dim=1).median()
    directions = torch.nn.functional.normalize(rows)
    alike = ((directions @ directions.T).fill_diagonal_(0) > _UNTRAINED_LIKENESS).any(1)
    return sorted({token for token, untrained in zip(added, tiny | alike, strict=True) if untrained} & set(used))


def _trained_parameter(model: Any, name: str) -> Tensor:
    """The parameter that was trained under this name, perhaps in the text model without its wrapper."""
    with suppress(AttributeError):
        return model.get_parameter(name)
    owner, _, rest = name.partition(".")
    return (model.get_output_embeddings() if owner == "lm_head" else model.get_decoder()).get_parameter(rest)


@dataclass(frozen=True)
class InitialModel:
    """The model that training starts from. Every rank and the export build the same one."""

    settings: SftSettings
    source: ModelSource
    tokens: SpecialTokens
    earlier: Path | None = None  # the folder of --adapter
    on_all_linear: bool = False  # peft chooses the targets; true only in a migrated run

    @property
    def is_quantised(self) -> bool:
        return bool(bits_of(self.source.config, self.settings))

    @property
    def is_whole(self) -> bool:
        """Whether it is saved with its vision tower. An earlier adapter fits only the class that it was trained on."""
        return needs_whole_model(self.earlier) if self.earlier else True

    def build(self, compute: Compute | None) -> tuple[Any, Any]:
        """The transformers model, whose trainable parameters ask for gradients, and its peft wrapper or None.

        With `compute` it is for training, and may lack its vision tower. Without, it is as it will be saved.
        """
        torch.manual_seed(self.settings.seed)
        whole = self.is_whole and (bool(self.earlier) or not compute)
        if compute and self.is_quantised:
            model = load_quantised(self.source.folder, self.settings, compute, whole)
        else:
            model = load_original(self.source, self.settings, whole)
        for table in dict.fromkeys(
            each.weight for each in (model.get_output_embeddings(), model.get_input_embeddings())
        ):
            self._initialise_untrained(table.data)
        adapter = None
        if self.earlier:
            adapter = continue_adapter(model, self.earlier, self.settings.lora_dropout)
        elif self.settings.lora_rank:
            adapter = add_lora(model, self.settings, self.tokens.untrained, self.on_all_linear)
        if model.config.get_text_config() is not model.config:
            # Text never reaches a vision or audio tower, and DDP would wait for its gradients.
            used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
            for parameter in set(model.parameters()) - used:
                parameter.requires_grad = False
        return model, adapter

    def _initialise_untrained(self, table: Tensor) -> None:
        """A new stop token starts as the one that the model knows, and the others as an average token."""
        usual = table[:: max(1, len(table) // 1000)].float().cpu()
        for token in self.tokens.untrained:
            if token in self.tokens.stop_ids and self.tokens.known_stop not in (None, *self.tokens.untrained):
                table[token] = table[self.tokens.known_stop]
            else:
                table[token] = usual.mean(0) + 0.1 * usual.std(0) * torch.randn(table.shape[1])

    def export(
        self, weights: Iterable[tuple[str, Tensor]], tokenizer: Any, folder: Path, compute: Compute
    ) -> tuple[dict[str, Path], float]:
        """Write the model with these trained weights, and the adapter if there is one.

        Returns their folders by name, and the most that training has moved a weight.
        """
        model, adapter = self.build(None)
        dtype = _DTYPES.get(self.settings.save_dtype, model.dtype)
        largest_update = 0.0
        for name, weight in weights:
            parameter = _trained_parameter(model, name.removeprefix("model."))  # AnswerLoss holds it as .model
            largest_update = max(largest_update, (weight - parameter.data).abs_().max().item())
            if adapter:  # stays fp32 until it is merged
                parameter.data = weight
            elif compute.dtype == torch.bfloat16:  # training and validation saw these rounded to nearest
                parameter.data = weight.to(dtype)
            else:
                parameter.data = cast(weight, dtype, name)
        outputs = {name: folder / f"candidate-{name}" for name in self.settings.outputs}
        self._set_stops(model, tokenizer)
        if adapter:
            self._save_adapter(adapter, tokenizer, outputs[ADAPTER])
        else:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
            save_model(model, tokenizer, outputs[MODEL])
        if adapter and self.settings.merge:
            _save_merged(adapter, dtype, tokenizer, outputs[MODEL])
        return outputs, largest_update

    def _save_adapter(self, adapter: Any, tokenizer: Any, folder: Path) -> None:
        remove(folder)
        config = adapter.peft_config["default"]
        config.base_model_name_or_path, config.revision = self.source.name, self.source.revision
        if not self.source.revision:
            config.base_model_name_or_path = str(self.source.folder)  # to be found from any working directory
        adapter.save_pretrained(folder, save_embedding_layers=False)
        adapter.generation_config.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    def _set_stops(self, model: Any, tokenizer: Any) -> None:
        """Put the stop tokens in the config, the generation config and the tokenizer. Engines differ on that."""
        if not self.tokens.stop_ids:
            return
        model.config.eos_token_id, model.generation_config.eos_token_id = self.tokens.stop_ids[0], self.tokens.stop_ids
        text_config = model.config.get_text_config()
        text_config.eos_token_id = self.tokens.stop_ids[0]
        if tokenizer is None:
            return
        if "eos_token" not in str(tokenizer.chat_template):  # or the template would change its meaning
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(self.tokens.stop_ids[0])
        if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= text_config.vocab_size:
            tokenizer.pad_token = tokenizer.eos_token
        model.generation_config.pad_token_id = tokenizer.pad_token_id


def _save_merged(adapter: Any, dtype: torch.dtype, tokenizer: Any, folder: Path) -> None:
    model, weights = merged_weights(adapter, dtype)
    if getattr(model, "is_quantized", False):  # what is written is not
        model.hf_quantizer = model._weight_conversions = None
    save_model(model, tokenizer, folder, weights)
    config = read_json_or_empty(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        part["dtype"] = str(dtype).removeprefix("torch.")
    write_json(folder / "config.json", config)
