"""The HTML report: one self-contained file without scripts. The template escapes every value."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from delta_tools.evaluation.summary_metrics import METRICS, format_limit_check, format_metric

STAGE_TITLES = {
    "decode_ms": "Decoding, parallel to the stages",
    "backbone_ms": "Backbone",
    "fusion_ms": "Fusion",
    "latency_ms": "Latency: backbone and fusion",
}
ERROR_TITLES = {
    "cells_wrongly_free": "cells wrongly free",
    "misses": "missed",
    "false_positives": "false positives",
    "cells_missed": "occupied cells missed",
    "cells_wrongly_occupied": "cells wrongly occupied",
}


def render_page(report: Mapping[str, Any], images: Sequence[Mapping[str, Any]]) -> str:
    """Render the content of report.json as HTML. `images` has one draw_plots result for each bag."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "data_uri": _to_data_uri,
        "format_limit_check": format_limit_check,
        "format_count": "{:,}".format,
    }
    environment.globals |= {
        "format_metric": format_metric,
        "METRICS": METRICS,
        "STAGE_TITLES": STAGE_TITLES,
        "ERROR_TITLES": ERROR_TITLES,
    }
    columns = [name for name in METRICS if any(name in bag.get("figures", {}) for bag in report["bags"])]
    return environment.get_template("report.html").render(report=report, images=images, columns=columns)


def _to_data_uri(image: bytes) -> str:
    subtype = "svg+xml" if image.startswith(b"<") else "jpeg"
    return f"data:image/{subtype};base64,{b64encode(image).decode()}"
