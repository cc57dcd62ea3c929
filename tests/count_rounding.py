"""Rounds a layer of 27B at 1/32 of its widths and tile, which takes as many launches outside the graphs."""

import torch

from jobs.qat.gguf import codecs
from jobs.qat.gguf.types import BY_NAME
from jobs.qat.training import rounding
from shared.model.devices import choose_compute

SHRINK = 32
# [out, in] of the matrices that share an input, in a layer with full attention. The first stage only warms up.
STAGES = [
    [(1024, 1024)],
    [(12288, 5120), (1024, 5120), (1024, 5120)],
    [(5120, 6144)],
    [(17408, 5120), (17408, 5120)],
    [(5120, 17408)],
]


def matrix(rows, width):
    weight = torch.randn(rows, width)
    start = codecs.encode(weight, BY_NAME["q4_0"])
    on_gpu = type(start)(start.type, start.shape, start.data.cuda())
    return rounding.Matrix(weight.cuda(), torch.eye(width).cuda(), torch.eye(rows).cuda(), on_gpu)


if __name__ == "__main__":
    choose_compute("cuda", "fp32")
    rounding._GRAPH_TILE //= SHRINK
    for stage in STAGES:
        rounding.round_with_feedback([matrix(rows // SHRINK, width // SHRINK) for rows, width in stage])
