"""The report's SVG plots. Names from a bag, a model or a label file appear only in the HTML captions."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from delta_tools.evaluation.comparison import GroundTruthComparison
from delta_tools.evaluation.timeline import TimeSeries
from delta_tools.metrics.average_precision import DISTANCES_M, RECALLS

BLUE, RED, AMBER, PURPLE, GREEN, GREY = "#2563c9", "#d23b3b", "#dd9a12", "#8655d0", "#1d8f68", "#5b6575"
BLUES = ("#0b2f6b", "#2563c9", "#6aa1ee", "#b5d0f7")
WIDE_FIGURE_SIZE, SMALL_FIGURE_SIZE = (5.4, 2.5), (3.5, 2.7)  # inches
MAX_MARKER_POINTS = 30
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9c0cc",
    "axes.labelcolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "legend.frameon": False,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.4,
    "svg.hashsalt": "",
}
OBJECT_ERROR_STYLES = {"misses": ("missed", RED), "false_positives": ("false positives", AMBER)}
CELL_ERROR_STYLES = {
    "cells_missed": ("missed", PURPLE),
    "cells_wrongly_occupied": ("wrongly occupied", AMBER),
    "cells_wrongly_free": ("wrongly free", RED),
}


def draw_plots(
    report: Mapping[str, Any],
    comparisons: Mapping[str, GroundTruthComparison],
    latency_series: TimeSeries,
    work_series: TimeSeries,
) -> dict[str, Any]:
    """Return the report's images, by section and then by name."""
    with mpl.rc_context(STYLE):
        images = {
            section: _draw_comparison_plots(comparison, report[section])
            for section, comparison in comparisons.items()
        }
        images["speed"] = _draw_speed_plots(latency_series, work_series) if len(latency_series) > 1 else {}
    return images


def _draw_comparison_plots(comparison: GroundTruthComparison, summary: Mapping[str, Any]) -> dict[str, Any]:
    images: dict[str, Any] = {"worst": comparison.worst_frames.render_images()}
    if comparison.object_metrics and not comparison.is_dense_reference:
        curves = comparison.object_metrics.compute_precision_curves()
        images["curves"] = {
            name: _draw_precision_curves(
                class_curves, SMALL_FIGURE_SIZE if len(curves) > 1 else WIDE_FIGURE_SIZE
            )
            for name, class_curves in curves.items()
        }
    if by_range := summary.get("occupancy", {}).get("by_range"):
        images["by_range"] = _draw_range_bars(by_range)
    if len(comparison.timeline) > 1:
        times, values = comparison.timeline.get_points()
        for name, error_styles in (("objects", OBJECT_ERROR_STYLES), ("cells", CELL_ERROR_STYLES)):
            if lines := {
                line_style: values[key]
                for key, line_style in error_styles.items()
                if np.any(values.get(key, 0))
            }:
                axes = _plot_time_series(times, comparison.timeline.bin_size, lines, f"{name} per frame set")
                axes.set_ylim(0, max(axes.get_ylim()[1], 1.05))
                axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
                images[f"{name}_over_time"] = _render_svg(axes)
    return images


def _draw_speed_plots(latency_series: TimeSeries, work_series: TimeSeries) -> dict[str, bytes]:
    times, values = latency_series.get_points()
    latency_axes = _plot_time_series(
        times, latency_series.bin_size, {("latency", BLUE): values["latency_ms"]}, "milliseconds"
    )
    latency_axes.set_ylim(0, 1.1 * values["latency_ms"].max())
    times, values = work_series.get_points()
    skipped_axes = _plot_time_series(
        times, work_series.bin_size, {("work skipped", GREEN): 1 - values["work"]}, "of the dense work"
    )
    skipped_axes.set_ylim(0, 1)
    skipped_axes.yaxis.set_major_formatter(PercentFormatter(1))
    return {"latency": _render_svg(latency_axes), "skipped": _render_svg(skipped_axes)}


def _plot_time_series(
    times: np.ndarray, bin_size: int, lines: Mapping[tuple[str, str], np.ndarray], y_label: str
) -> Axes:
    axes = _create_axes(
        WIDE_FIGURE_SIZE,
        "seconds into the bag" + (f" (means of {bin_size} frame sets)" if bin_size > 1 else ""),
        y_label,
    )
    for (label, colour), values in lines.items():
        marker = "o" if len(times) < MAX_MARKER_POINTS else None
        axes.plot(
            times, values, color=colour, label=label, marker=marker, markersize=3, clip_on=False, alpha=0.85
        )
    return axes


def _draw_precision_curves(curves: np.ndarray, size: tuple[float, float]) -> bytes:
    axes = _create_axes(size, "recall", "precision")
    for order, (distance_m, curve, colour) in enumerate(zip(DISTANCES_M, curves, BLUES, strict=True)):
        axes.plot(RECALLS, curve, color=colour, label=f"{distance_m:g} m", zorder=9 - order, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    return _render_svg(axes)


def _draw_range_bars(bands: list[dict[str, Any]]) -> bytes:
    axes = _create_axes(WIDE_FIGURE_SIZE, "metres from the nearest camera", "")
    metric_styles = {
        "occupancy_iou": ("occupied IoU", BLUE),
        "free_iou": ("free IoU", GREEN),
        "false_free_rate": ("false free", RED),
    }
    for offset, (key, (label, colour)) in enumerate(metric_styles.items(), -1):
        bars = axes.bar(
            np.arange(len(bands)) + 0.27 * offset,
            [band[key] or 0 for band in bands],
            0.25,
            color=colour,
            label=label,
        )
        axes.bar_label(
            bars, ["" if band[key] is None else f"{band[key]:.2f}" for band in bands], size=7, color=GREY
        )
    names = [
        f"{band['from_m']}\N{EN DASH}{band['to_m']}" if band["to_m"] else f"{band['from_m']}+"
        for band in bands
    ]
    axes.set_xticks(range(len(bands)), names)
    axes.set(ylim=(0, 1.1))
    axes.grid(axis="x", visible=False)
    return _render_svg(axes)


def _create_axes(size: tuple[float, float], x_label: str, y_label: str) -> Axes:
    """Create axes with fixed margins, since automatic layout takes as long as drawing."""
    width, height = size
    axes = Figure(figsize=size).add_axes((0.62 / width, 0.45 / height, 1 - 0.77 / width, 1 - 0.75 / height))
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _render_svg(axes: Axes) -> bytes:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncols=4, borderaxespad=0, borderpad=0)
    file = BytesIO()
    axes.figure.figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None}, transparent=True)
    return file.getvalue()
