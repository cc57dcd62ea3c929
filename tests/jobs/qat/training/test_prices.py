import pytest
import torch

from jobs.qat.gguf.container import Spec, tensor_bytes
from jobs.qat.gguf.layout import Slot
from jobs.qat.gguf.types import BY_NAME
from jobs.qat.training.prices import choose_types

SHAPE = (64, 256)


def choose(prices, bits, shape=SHAPE, role="matrix"):
    slots = [Slot(str(number), shape, "", shape, 0, role) for number in range(len(prices))]
    statistics = {f"prices/{number}": torch.tensor(each, dtype=torch.float32) for number, each in enumerate(prices)}
    room = int(bits * len(slots) * shape[0] * shape[1] / 8)
    kinds = list(choose_types(slots, statistics, frozenset(slot.name for slot in slots), room).values())
    return kinds, sum(tensor_bytes(Spec(kind, shape)) for kind in kinds) / room


@pytest.mark.parametrize("bits", [1.8, 2.5, 3.5, 5, 7.5])
def test_the_room_is_nearly_filled_and_what_matters_more_gets_more_bits(bits):
    kinds, used = choose([(1.1**number, 3 * 1.1**number, 0) for number in range(40)], bits)
    sizes = [kind.size(SHAPE) for kind in kinds]
    assert 0.99 < used <= 1 and sum(sizes[:10]) < sum(sizes[-10:])


def test_a_matrix_whose_inputs_round_badly_gets_small_blocks():
    assert choose([(1, 3, 0), (1, 3, 1)], 4.5)[0] == [BY_NAME["q4_k"], BY_NAME["iq4_nl"]]


def test_widths_and_tables_limit_the_types():
    assert {kind.group for kind in choose([(1, 3, 0)] * 4, 5, (64, 96))[0]} == {32}
    assert choose([(1, 1, 0)], 2.7, role="table")[0] == [BY_NAME["q2_k"]]
