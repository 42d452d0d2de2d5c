"""The result of tuning, as a text summary and as a plot."""

from dataclasses import dataclass
from io import BytesIO

from delta_tools.tuning.adapter import TuningMetrics


@dataclass(frozen=True)
class TuningReport:
    """The result of tuning on one clip. All metrics are measured on the held-out frames."""

    device: str
    budget: float
    first_frame: int
    tuned_frame_count: int
    held_out_frame_count: int
    confident_summary: str  # count and label of the dense network's high-confidence held-out predictions
    dense: TuningMetrics
    baseline: TuningMetrics  # with the model's thresholds before tuning
    is_unchanged: bool  # the baseline thresholds were no worse than the search result, and were kept
    by_scale: dict[float, TuningMetrics]
    warnings: list[str]

    def format_summary(self) -> str:
        rows = {"dense": self.dense, "before": self.baseline, "tuned": self.by_scale[1.0]}
        lines = [
            f"Tuned on {self.tuned_frame_count} frame sets from number {self.first_frame} on, and checked "
            f"on the next {self.held_out_frame_count}, which contain {self.confident_summary}:",
            f"{'':8}{'kept':>8}{'error':>8}{'work':>7}{'ms':>9}",
            *(
                f"{name:8}{metrics.kept_share:8.1%}{metrics.error:8.3f}{metrics.work_share:7.0%}{metrics.milliseconds:9.2f}"
                for name, metrics in rows.items()
            ),
            f"The error budget was {self.budget:g}. The times are the engine's for one frame set, on "
            f"{self.device}.",
        ]
        if self.is_unchanged:
            lines.append("The model's thresholds were as good as any found, so the new file keeps them.")
        return "\n".join(lines)

    def render_plot(self) -> bytes:
        """Return a PNG plot of agreement and error against speedup."""
        from matplotlib.figure import Figure

        def compute_speedup(metrics: TuningMetrics) -> float:
            return self.dense.milliseconds / metrics.milliseconds

        figure = Figure(figsize=(10, 4), dpi=120, layout="constrained")
        figure.suptitle(
            "Speed against agreement with the dense network, "
            f"on {self.held_out_frame_count} held-out frame sets"
        )
        retained_axes, error_axes = figure.subplots(1, 2, sharex=True)
        for axes, name, factor in ((retained_axes, "kept_share", 100), (error_axes, "error", 1)):
            points = {
                scale: (compute_speedup(metrics), factor * getattr(metrics, name))
                for scale, metrics in self.by_scale.items()
            }
            axes.plot(*zip(*points.values(), strict=True), "o-", label="by threshold_scale")
            axes.plot(*points[1.0], "o", markersize=11, label="tuned")
            axes.plot(
                compute_speedup(self.baseline), factor * getattr(self.baseline, name), "s", label="before"
            )
            for scale, point in points.items():
                axes.annotate(f"{scale:g}", point, xytext=(5, 7), textcoords="offset points", fontsize=8)
            axes.set_xlabel(f"speedup over the engine's dense pass ({self.device})")
            axes.margins(0.1)
            axes.grid(alpha=0.3)
        retained_axes.set_ylabel("detections kept, %")
        error_axes.set_ylabel("error")
        error_axes.axhline(self.budget, color="grey", linestyle="--", label="budget")
        error_axes.legend()
        figure.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()
