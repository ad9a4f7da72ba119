"""Plots, made without pyplot so that no global state or window is touched."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from principals import metrics
from principals.auditing import Audit
from principals.auditing.figures import Scored
from principals.support import storage
from principals.support.outputs import png_mark

COLOURS = {"clean": "#4477aa", "attacked": "#ee6677", "certified": "#228833"}
NORMAL, ANOMALOUS = "#4477aa", "#ee7733"
MAX_TIMELINES = 24

Series = Mapping[str, tuple[ArrayLike, ArrayLike]]


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """A figure with a grid of plain axes, each `width` by `height` inches."""
    figure = Figure((columns * width, rows * height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for plot in axes:
        plot.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure: Figure, path: Path) -> None:
    """Write a PNG, atomically."""
    with storage.atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110, metadata=png_mark("figure"))


def draw_lines(plot: Axes, series: Series, x_label: str, y_label: str, marker: str = "") -> None:
    """One line for each named pair of x and y."""
    for name, (x, y) in series.items():
        plot.plot(x, y, marker=marker, color=COLOURS.get(name), label=name.replace("$", r"\$"))
    plot.set(xlabel=x_label, ylabel=y_label)
    plot.legend(frameon=False, fontsize=8)


def lines(series: Series, x_label: str, y_label: str, marker: str = "") -> Figure:
    """The same, as a figure of its own."""
    figure, (plot,) = panels(1, 1, 4.6, 3.4)
    draw_lines(plot, series, x_label, y_label, marker)
    return figure


def roc(scored: Scored) -> Figure:
    """Detections against false alarms."""
    curves = {name: metrics.roc(scored.anomalous, scores) for name, scores in scored.scores.items()}
    return lines(curves, "false alarms", "detections")


def draw_histogram(
    plot: Axes, scores: NDArray[np.float32], anomalous: NDArray[np.bool_], among: ArrayLike
) -> None:
    """Normal and anomalous scores, on the range of `among`. The last bin takes the long tail."""
    low, high = np.quantile(np.asarray(among), (0, 0.97))
    bins = np.histogram_bin_edges([low, high], 40)
    for rows, colour, name in ((~anomalous, NORMAL, "normal"), (anomalous, ANOMALOUS, "anomalous")):
        plot.hist(scores[rows].clip(max=high), bins.tolist(), color=colour, alpha=0.7, label=name)
    plot.set_yticks([])
    plot.spines["left"].set_visible(False)


def histograms(scored: Scored) -> Figure:
    """Scores of each kind, with the threshold."""
    figure, axes = panels(1, len(scored.scores), 3.1, 2.4)
    for plot, (name, scores) in zip(axes, scored.scores.items(), strict=True):
        draw_histogram(plot, scores, scored.anomalous, list(scored.scores.values()))
        plot.set(title=name, xlabel="score")
        if scored.threshold is not None:
            plot.axvline(scored.threshold, color="black", linestyle=":", label="threshold")
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def histogram(scored: Scored, limits: tuple[float, float]) -> Figure:
    """Clean scores with the threshold. Those beyond `limits` go into the last bin."""
    figure, (plot,) = panels(1, 1, 4.6, 3.4)
    scores = scored.scores["clean"].clip(*limits)
    draw_histogram(plot, scores, scored.anomalous, scores)
    plot.axvline(scored.threshold or 0.0, color="black", linestyle=":", label="threshold")
    plot.set(xlabel="score")
    plot.legend(frameon=False, fontsize=8)
    return figure


def comparison(audits: Mapping[str, Audit]) -> Figure:
    """Several detectors side by side: clean above, attacked below."""
    figure, axes = panels(2, len(audits), 3.0, 1.7)
    for column, (title, audit) in enumerate(audits.items()):
        for plot, name in zip(axes[column :: len(audits)], ("clean", "attacked"), strict=True):
            draw_histogram(plot, audit.scores[name], audit.anomalous, list(audit.scores.values()))
            text = f"{title}, {name}: AUROC {getattr(audit.auroc, name):.2f}"
            plot.set_title(text, fontsize=10)
            plot.set_xticks([])
        axes[column + len(audits)].set_xlabel("score")
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def timelines(scored: Scored) -> list[tuple[str, Figure]]:
    """For each clip, its name and its scores over time, with anomalous frames shaded."""
    found, items = [], scored.items
    frames = (row for row, item in enumerate(items) if item.time is not None)
    for name, group in groupby(frames, lambda row: items[row].source.name):
        rows = list(group)
        times = [items[row].time or 0.0 for row in rows]
        figure, (plot,) = panels(1, 1, 4.6, 1.7)
        for kind, scores in scored.scores.items():
            plot.plot(times, scores[rows], ".-", color=COLOURS[kind], lw=1, ms=2, label=kind)
        shade = {"color": ANOMALOUS, "alpha": 0.15, "transform": plot.get_xaxis_transform()}
        plot.fill_between(times, 0, 1, where=[items[r].anomalous for r in rows], **shade)  # type: ignore[arg-type]
        if scored.threshold is not None:
            plot.axhline(scored.threshold, color="black", linestyle=":")
        plot.set(xlabel="seconds", ylabel="score")
        found.append((name, figure))
        if len(found) == MAX_TIMELINES:
            break
    if found:
        found[0][1].axes[0].legend(frameon=False, fontsize=7)
    return found


def contact_sheet(rows: Mapping[str, Sequence[Image.Image]]) -> Figure:
    """Labelled rows of small pictures."""
    columns = max(map(len, rows.values()))
    figure = Figure((0.75 * columns + 1.8, 0.75 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for plots, (name, images) in zip(grid, rows.items(), strict=True):
        for plot, image in zip(plots, images, strict=False):
            plot.imshow(image.convert("RGB"))
        for plot in plots:
            plot.set(xticks=[], yticks=[], frame_on=False)
        plots[0].set_ylabel(name, rotation=0, ha="right", va="center", fontsize=8)
    return figure
