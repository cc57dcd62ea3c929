"""95% intervals for an accuracy, and for the difference of two on the same rows."""

import math

_Z = 1.959964


def wilson(correct: int, rows: int) -> tuple[float, float]:
    """The score interval of a share (Wilson, 1927)."""
    spread = _Z * math.sqrt(correct * (rows - correct) / rows + _Z**2 / 4)
    low, high = ((correct + _Z**2 / 2 + sign * spread) / (rows + _Z**2) for sign in (-1, 1))
    return low if correct else 0.0, high if correct < rows else 1.0


def tango(gained: int, lost: int, rows: int) -> tuple[float, float]:
    """The score interval of (gained - lost) / rows (Tango, 1998). It holds with few changed rows, or none."""

    def is_plausible(difference: float) -> bool:
        b = (2 * rows - gained + lost) * difference - gained - lost
        root = math.sqrt(max(0, b**2 + 8 * rows * lost * difference * (1 - difference)))
        lost_share = (root - b) / (4 * rows)  # its likeliest value, given the difference
        variance = rows * (2 * lost_share + difference * (1 - difference))
        return (gained - lost - rows * difference) ** 2 <= _Z**2 * variance

    def end(outside: float) -> float:
        inside = (gained - lost) / rows
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return inside

    return end(-1), end(1)
