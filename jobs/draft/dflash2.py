"""What DFlash 2 adds to DFlash: convolutions along a block, and a selector that ties each token to the one before.

This follows `dflash/model.py` of dflash 0.1.0. Both start without effect, so a DFlash drafter can be trained on as one.
"""

from typing import Any

import torch
from torch import Tensor, nn

KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")  # in `dflash_config`
_SAMPLED_TOKENS = 8192


def usual_sizes(hidden: int) -> dict[str, int]:
    """The published ones, or smaller for a narrow target. llama.cpp packs k (k + 1) numbers into a hidden state."""
    top_k = next(k for k in (16, 8, 4, 2) if k * (k + 1) <= hidden)
    group = next(size for size in (16, 8, 4, 2, 1) if hidden % size == 0)
    return dict(zip(KEYS, (2, group, 256 if hidden >= 2048 else min(64, hidden), top_k), strict=True))


class BlockConvolution(nn.Module):
    """Causal filters before and after a sublayer. Each is a fixed part, and one from the sublayer's normed input."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, taps = config.hidden_size, config.dflash_config["conv_kernel_size"]
        self.groups = hidden // config.dflash_config["conv_group_size"]
        self.base_kernel = nn.Parameter(torch.empty(2, taps, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * taps * self.groups, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.kernel_projection.weight.zero_()
        self.base_kernel.zero_()[:, 0] = 1

    def kernels(self, normed: Tensor) -> Tensor:
        """[tokens, hidden] to [tokens, side, taps, groups, 1]."""
        return self.kernel_projection(normed).unflatten(1, (2, -1, self.groups, 1))

    def forward(self, x: Tensor, kernels: Tensor, side: int, block_size: int) -> Tensor:
        """Filter `x` [tokens, hidden]. No tap reaches across the start of a block."""
        blocks = x.view(-1, block_size, self.groups, x.shape[1] // self.groups)
        dynamic, base = kernels[:, side].unflatten(0, blocks.shape[:2]), self.base_kernel[side].to(x.dtype)
        output = blocks * (base[0].view(self.groups, -1) + dynamic[:, :, 0])
        for tap in range(1, min(len(base), block_size)):
            earlier = blocks[:, :-tap] * (base[tap].view(self.groups, -1) + dynamic[:, tap:, tap])
            output = output + nn.functional.pad(earlier, (0, 0, 0, 0, tap, 0))
        return output.view_as(x)


class CandidateSelector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        rank, self.top_k = config.dflash_config["selector_rank"], config.dflash_config["selector_top_k"]
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, rank))
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What is added to the logits of `candidates` [tokens, k] after `previous` [tokens]: [tokens, k]."""
        query = nn.functional.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (nn.functional.embedding(candidates, self.successor_codebook) * query[:, None]).sum(-1)

    @torch.no_grad()
    def initialise(self, embedding: Tensor, gain: Tensor) -> None:
        """Like tokens get like predecessor codes. `gain` [hidden] is that of the drafter's last norm."""
        self.successor_codebook.zero_()
        sample = embedding[:: max(1, len(embedding) // _SAMPLED_TOKENS)].float().cpu()
        mixing = torch.randn(embedding.shape[1], self.predecessor_codebook.shape[1])
        for codes, rows in zip(
            *(x.split(_SAMPLED_TOKENS) for x in (self.predecessor_codebook, embedding)), strict=True
        ):
            codes.copy_(nn.functional.rms_norm((rows.float().cpu() - sample.mean(0)) @ mixing, codes.shape[1:]))
        self.hidden_projection.weight.normal_(std=1 / gain.float().norm().item())
