"""GGUF tensor types: those that the `gguf` package knows, and the ternary ones that it lacks."""

import math
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES


@dataclass(frozen=True)
class TensorType:
    name: str
    id: int
    group: int  # weights in one block
    block_bytes: int

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.group * self.block_bytes

    @property
    def ternary(self) -> bool:
        return self in FILE_TYPES


Q2_0 = TensorType("Q2_0", 42, 64, 18)
PQ2_0 = TensorType("PQ2_0", 142, 128, 34)
PTQ1_0 = TensorType("PTQ1_0", 143, 128, 28)
TQ1_0 = TensorType("TQ1_0", 34, 256, 54)
TQ2_0 = TensorType("TQ2_0", 35, 256, 66)
# The PrismML fork once wrote PQ2_0 blocks under the id that mainline then gave to Q2_0.
OLD_Q2_0 = TensorType("Q2_0_128", 42, 128, 34)

# The value of general.file_type for each ternary type.
FILE_TYPES = {Q2_0: 41, PQ2_0: 141, PTQ1_0: 143, TQ1_0: 36, TQ2_0: 37, OLD_Q2_0: 41}
# Types that are only read, and the written type that holds the same values.
SUCCESSORS = {OLD_Q2_0: PQ2_0, PTQ1_0: PQ2_0, TQ1_0: TQ2_0}

BY_ID = {int(kind): TensorType(kind.name, int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
BY_ID |= {kind.id: kind for kind in FILE_TYPES if kind != OLD_Q2_0}
BY_NAME = {kind.name.lower(): kind for kind in BY_ID.values()}
F32, F16, BF16, Q8_0 = (BY_NAME[name] for name in ("f32", "f16", "bf16", "q8_0"))
