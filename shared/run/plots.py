"""Plots that sit inside a report's page."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # a label with two dollar signs is no formula


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]

    @matplotlib.rc_context(_PLAIN_TEXT)
    def data_uri(self) -> str:
        figure = Figure(figsize=(5.6, 3.2), layout="constrained")
        axes = figure.subplots()
        for name, points in self.series.items():
            if points:
                axes.plot(*zip(*points, strict=True), marker="o" if len(points) <= 70 else "", ms=3.5, label=name)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if axes.lines:
            axes.legend(frameon=False)
        return _data_uri(figure)


@dataclass(frozen=True)
class Map:
    """Values from zero up on a grid, with one inner list for each column."""

    title: str
    x_label: str
    y_label: str
    columns: list[list[float]]
    highest: float | None = None  # of the colours
    labels: tuple[list[str], list[str]] | None = None  # of the columns and the rows, in place of their numbers

    @matplotlib.rc_context(_PLAIN_TEXT)
    def data_uri(self) -> str:
        figure = Figure(figsize=(5.6, 2.4 if self.labels else 2.0), layout="constrained")
        axes = figure.subplots()
        cells = axes.imshow(
            list(zip(*self.columns, strict=True)),
            cmap="Blues",
            vmin=0,
            vmax=self.highest,
            aspect="auto",
            interpolation="none",
        )
        figure.colorbar(cells)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        for number, axis in enumerate((axes.xaxis, axes.yaxis)):
            axis.set_major_locator(MaxNLocator(integer=True))
            if self.labels:
                axis.set_ticks(range(len(self.labels[number])), self.labels[number], fontsize="small")
        return _data_uri(figure)


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
