import pytest
import torch

from jobs.qat.gguf import codecs
from jobs.qat.gguf.types import BY_NAME, Q2_0
from jobs.qat.training.best import BestState
from jobs.qat.training.descent import descend
from jobs.qat.training.rounding import Matrix, damped, damped_hessian, round_with_feedback, symmetric


def round_one(*matrix):
    return round_with_feedback([Matrix(*matrix)])[0]


def positive_definite(size):
    mixing = torch.randn(size, size) * torch.logspace(0, -1.5, size)
    return damped(mixing @ mixing.T, 0.01)


def problem(rows=100, width=192):
    torch.manual_seed(0)
    weight, input_hessian, output_fisher = torch.randn(rows, width), positive_definite(width), positive_definite(rows)

    def cost(rounded):
        error = rounded - weight
        return (output_fisher @ error @ input_hessian * error).sum()

    return weight, input_hessian, output_fisher, cost


@pytest.mark.parametrize("name", ["q2_0", "q4_0", "q4_1", "q8_0"])
def test_each_side_of_the_feedback_lowers_the_error_that_matters(name):
    weight, input_hessian, output_fisher, cost = problem()
    start = codecs.encode(weight, BY_NAME[name])
    along_rows, both = (round_one(weight, input_hessian, each, start) for each in (None, output_fisher))
    assert cost(codecs.decode(both)) < 0.9 * cost(codecs.decode(along_rows)) < 0.9 * 0.7 * cost(codecs.decode(start))
    assert torch.equal(codecs.unpack(both).scales, codecs.unpack(start).scales) == (name != "q2_0")


def test_tiles_round_as_one_weight_at_a_time_does():
    weight, input_hessian, output_fisher, _ = problem(40, 64)
    start = codecs.encode(weight, BY_NAME["q4_0"])
    steps, wanted = codecs.unpack(start).scales.expand(-1, -1, 32).flatten(1).double(), torch.empty_like(weight)
    # Optimal Brain Surgeon's update on the Kronecker product, by rows and then by columns.
    rows, columns = (each.diagonal().argsort(descending=True) for each in (output_fisher, input_hessian))
    down, along = (
        torch.linalg.cholesky(matrix[order][:, order].double().inverse(), upper=True)
        for matrix, order in ((output_fisher, rows), (input_hessian, columns))
    )
    work = weight[rows][:, columns].double()
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            wanted[row, column] = (work[i, j] / steps[row, column]).round().clamp(-8, 7)
            error = work[i, j] - wanted[row, column] * steps[row, column]
            work -= error * torch.outer(down[i] / down[i, i], along[j] / along[j, j])
    rounded = round_one(weight, input_hessian, output_fisher, start)
    assert (codecs.unpack(rounded).codes.flatten(1) == wanted).float().mean() > 0.99


def test_matrices_side_by_side_are_rounded_as_each_is_alone():
    shapes = {(100, 192): "q4_0", (32, 192): "q4_0", (64, 128): "q2_0", (160, 64): "q2_0"}
    matrices = [
        Matrix(*each, codecs.encode(each[0], BY_NAME[shapes[at]])) for at in shapes for each in [problem(*at)[:3]]
    ]
    for matrix, together in zip(matrices, round_with_feedback(matrices), strict=True):
        assert (together.data == round_one(*matrix).data).float().mean() > 0.99


def test_sums_in_tf32_round_as_well_as_exact_ones():
    torch.manual_seed(0)
    x = torch.randn(4096, 192) @ positive_definite(192)
    x[:, 7] += 300 * x.std()  # as in a residual stream
    weight, weighted = torch.randn(64, 192), x * torch.rand(4096, 1)
    exact, start = x.T @ weighted, codecs.encode(weight, BY_NAME["q4_0"])
    cut = [(each.view(torch.int32) & -(2**13)).view(torch.float32) for each in (x, weighted)]
    costs = []
    for hessian in exact, symmetric(cut[0].T @ cut[1]):
        error = codecs.decode(round_one(weight, damped_hessian(hessian), None, start)) - weight
        costs.append((error @ exact * error).sum().item())
    assert costs[1] == pytest.approx(costs[0], rel=0.03)


def test_each_expert_is_rounded_for_its_own_inputs():
    weight, hessians = problem(64, 64)[0], torch.stack([positive_definite(64), positive_definite(64)])
    start = codecs.encode(weight, BY_NAME["q4_0"])

    def costs(given):
        errors = (codecs.decode(round_one(weight, given, None, start)) - weight).view(2, 32, 64)
        return (errors @ hessians * errors).sum((1, 2))

    assert (costs(hessians) < 0.5 * costs(hessians.flip(0))).all()


def test_single_flips_lower_the_error_and_leave_an_exact_matrix_alone():
    weight, input_hessian, output_fisher, cost = problem()
    start = codecs.unpack(codecs.encode(weight, Q2_0))
    flipped = start._replace(codes=descend(start, weight, input_hessian, output_fisher).round())
    assert cost(flipped.weight()) < 0.7 * cost(start.weight())
    assert torch.equal(descend(start, start.weight(), input_hessian, output_fisher), start.codes.float())


def test_the_best_state_ignores_worse_ones_and_nan():
    best = BestState({}, {"start": float("nan")})
    offers = {"a": 2.0, "b": 3.0, "c": float("nan"), "d": 1.0, "e": 1.0}
    assert [best.offer(name, loss, {name: torch.ones(1)}) for name, loss in offers.items()] == [1, 0, 0, 1, 0]
    assert list(best.data) == ["d"]
    assert [BestState({}, {"start": 1.0}, margin=0.1).offer("a", loss, {}) for loss in (0.95, 0.85)] == [False, True]
