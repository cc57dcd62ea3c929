import hashlib
import json

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.qat.gguf import codecs
from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.grids import GRIDS
from jobs.qat.gguf.types import BY_ID, BY_NAME, PQ2_0, Q2_0, TQ2_0

WRITTEN = [Q2_0, PQ2_0, TQ2_0]


def random_ternary(kind, seed, rows=3, width=512):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(-1, 2, (rows, width // kind.group, kind.group), generator=generator)
    return codecs.Quantised(codes, torch.randn(rows, width // kind.group, 1, generator=generator).half().float())


def test_the_recorded_blocks_decode_exactly_and_pack_to_the_same_bytes(test_data):
    cases = json.loads((test_data / "vectors/block_vectors.json").read_text())["cases"]
    assert {case["type"] for case in cases} == {"Q2_0", "PQ2_0", "PTQ1_0", "TQ1_0", "TQ2_0", "Q4_0"}
    for case in cases:
        kind, data = BY_ID[case["type_id"]], torch.tensor([list(bytes.fromhex(case["packed_hex"]))], dtype=torch.uint8)
        packed = Packed(kind, (1, data.numel() // kind.block_bytes * kind.group), data)
        row = codecs.decode(packed)[0]
        if "row_sha256" in case:
            assert hashlib.sha256(row.numpy().tobytes()).hexdigest() == case["row_sha256"], case["name"]
        assert row[: len(case["decoded"])].tolist() == case["decoded"], case["name"]
        if kind in WRITTEN:
            assert torch.equal(codecs.pack_ternary(codecs.unpack(packed), kind).data, data), case["name"]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from(WRITTEN), st.sampled_from(WRITTEN), st.integers(0, 2**31))
def test_recoding_keeps_every_value_or_declines(source, target, seed):
    ternary = random_ternary(source, seed)
    recoded = codecs.recode(codecs.pack_ternary(ternary, source), target)
    if target.group > source.group:
        assert recoded is None
    else:
        assert torch.equal(codecs.decode(recoded), ternary.weight())
        assert torch.equal(codecs.recode(recoded, source).data, codecs.pack_ternary(ternary, source).data)


@pytest.mark.parametrize("name", ["tq2_0", "q8_0", "f16", "bf16"])
def test_decoding_agrees_with_the_gguf_package(name):
    kind = BY_NAME[name]
    packed = codecs.encode(torch.randn(4, 512, generator=torch.Generator().manual_seed(0)), kind)
    expected = gguf.dequantize(packed.data.numpy(), gguf.GGMLQuantizationType(kind.id))
    assert codecs.decode(packed).tolist() == expected.tolist()


def test_the_plain_fit_is_near_the_best_possible_and_survives_zeros():
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    error = codecs.decode(codecs.encode(weight, Q2_0)) - weight
    assert error.square().sum() / weight.square().sum() < 0.19  # the optimum is 0.18, and llama.cpp's rule gives 0.51


@pytest.mark.parametrize("kind", [kind for kind in GRIDS if not kind.ternary], ids=lambda kind: kind.name)
def test_a_grid_reads_and_writes_any_bytes_as_the_gguf_package_reads_them(kind):
    def expected(packed):
        return torch.from_numpy(gguf.dequantize(packed.data.numpy(), gguf.GGMLQuantizationType(kind.id)))

    torch.manual_seed(0)
    blocks, grid = torch.randint(256, (2, 6, 512 // kind.group, kind.block_bytes), dtype=torch.uint8), GRIDS[kind]
    scale_bytes = 2 * len(grid.multipliers(blocks))
    scales = torch.randn(*blocks.shape[1:-1], scale_bytes // 2).half().view(torch.uint8)
    blocks[..., grid.scale_at : grid.scale_at + scale_bytes] = scales
    first, second = (Packed(kind, (6, 512), each.flatten(1)) for each in blocks)
    torch.testing.assert_close(codecs.decode(first), expected(first))

    other_codes = codecs.unpack(first)._replace(codes=codecs.unpack(second).codes)
    torch.testing.assert_close(expected(codecs.with_codes(first, other_codes.codes)), other_codes.weight())
    factors = 2.0 ** torch.randint(3, (6, 512 // kind.group, 1))
    wanted = (expected(first).view(6, -1, kind.group) * factors).flatten(1)
    torch.testing.assert_close(expected(codecs.rescaled(first, factors)), wanted)
