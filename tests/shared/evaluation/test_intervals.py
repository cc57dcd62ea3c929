import numpy as np
import pytest

from shared.evaluation.intervals import tango, wilson


@pytest.mark.parametrize(
    ("correct", "rows", "interval"),  # Newcombe (1998), "Two-sided confidence intervals for the single proportion"
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilsons_interval_is_the_published_one(correct, rows, interval):
    assert wilson(correct, rows) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(("gained", "lost", "rows"), [(12, 2, 50), (1, 9, 20), (0, 0, 30), (0, 5, 40), (3, 3, 200)])
def test_the_paired_interval_ends_where_a_score_test_by_search_rejects(gained, lost, rows):
    for end in tango(gained, lost, rows):
        share = np.linspace(max(0, -end), (1 - end) / 2, 400_001)[1:-1]
        likelihood = gained * np.log(share + end) + lost * np.log(share)
        likeliest = share[(likelihood + (rows - gained - lost) * np.log(1 - 2 * share - end)).argmax()]
        deviation = np.sqrt(rows * (2 * likeliest + end - end**2))
        assert abs(gained - lost - rows * end) / deviation == pytest.approx(1.96, abs=2e-3)


def test_the_paired_interval_at_its_edges():
    assert tango(0, 10, 10)[0] == -1 and tango(0, 10, 10)[1] < -0.4
    assert tango(10, 0, 10) == pytest.approx([-end for end in reversed(tango(0, 10, 10))])
