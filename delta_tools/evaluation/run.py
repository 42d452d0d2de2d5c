"""Scores the bags, checks the limits, and writes the reports."""

import csv
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from delta_tools.evaluation.bag_evaluation import BagEvaluation, evaluate_bag
from delta_tools.evaluation.html_report import render_page
from delta_tools.evaluation.parallel import evaluate_bags_locally, evaluate_bags_on_cluster
from delta_tools.evaluation.request import EvaluationRequest
from delta_tools.evaluation.summary_metrics import METRICS, MetricLimit
from delta_tools.metrics.objects import MatchCounts
from delta_tools.output_directory import escape_cell, stage_output_directory

REPORT_FORMAT_VERSION = 1
REPORT_FILE, HTML_FILE, SCORES_FILE = "report.json", "report.html", "scores.csv"
COUNT_COLUMNS = ("labels", "matches", "misses", "false_positives")


def evaluate_bags(
    requests: Sequence[EvaluationRequest],
    output_directory: Path,
    limits: Sequence[MetricLimit] = (),
    *,
    jobs: int = 1,
    scheduler: str = "",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the reports to `output_directory`, and return the content of report.json.

    With one request and no `scheduler`, the bag's error is raised instead of being recorded in the report.
    """
    with stage_output_directory(
        output_directory, (HTML_FILE, SCORES_FILE, REPORT_FILE), overwrite=overwrite
    ) as staging_directory:
        if len(requests) == 1 and not scheduler:
            evaluations = [evaluate_bag(replace(requests[0], show_progress=True))]
        else:
            evaluations = _evaluate_bags_in_parallel(requests, jobs, scheduler)
        bag_reports = [evaluation.report for evaluation in evaluations]
        for bag_report in bag_reports:
            bag_report["checks"] = (
                [limit.check_metrics(bag_report["figures"]) for limit in limits]
                if "figures" in bag_report
                else []
            )
            bag_report["passed"] = "error" not in bag_report and all(
                check["passed"] for check in bag_report["checks"]
            )
        report = {
            "format": REPORT_FORMAT_VERSION,
            "passed": all(bag_report["passed"] for bag_report in bag_reports),
            "jobs": None if scheduler else jobs,
            "all_bags": _aggregate_label_metrics(bag_reports),
            "bags": bag_reports,
        }
        (staging_directory / REPORT_FILE).write_text(
            json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8"
        )
        page = render_page(report, [evaluation.images for evaluation in evaluations])
        (staging_directory / HTML_FILE).write_text(page, encoding="utf-8", errors="replace")
        _write_scores_csv(staging_directory / SCORES_FILE, bag_reports)
    return report


def _evaluate_bags_in_parallel(
    requests: Sequence[EvaluationRequest], jobs: int, scheduler: str
) -> list[BagEvaluation]:
    if not scheduler:
        # Reject an invalid model, or download a valid one, once instead of in every process.
        requests[0].playback_config.validate()
    evaluations: dict[int, BagEvaluation] = {}
    with closing(
        evaluate_bags_on_cluster(requests, scheduler) if scheduler else evaluate_bags_locally(requests, jobs)
    ) as results:
        for index, evaluations[index] in results:
            outcome = "failed" if "error" in evaluations[index].report else "scored"
            print(
                f"{len(evaluations)}/{len(requests)} bags: {requests[index].bag} {outcome}", file=sys.stderr
            )
    return [evaluations[index] for index in range(len(requests))]


def _aggregate_label_metrics(bag_reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the detection metrics over the labels of all bags."""
    bag_counts = [
        MatchCounts(
            scores["matches"],
            scores["misses"],
            scores["false_positives"],
            (scores["modp"] or 0) * scores["matches"],
        )
        for bag_report in bag_reports
        if (scores := bag_report.get("labels", {}).get("objects"))
    ]
    return MatchCounts.sum_counts(bag_counts).compute_metrics() if bag_counts else {}


def _write_scores_csv(path: Path, bag_reports: Sequence[dict[str, Any]]) -> None:
    """Write a row with an empty class for each bag, followed by a row for each labelled class."""
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        columns = ("bag", "source", "class", *COUNT_COLUMNS, *METRICS, "error")
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        for bag_report in bag_reports:
            labels = bag_report.get("labels", {})
            objects = labels.get("objects", {})
            common_cells = {
                "bag": bag_report["bag"],
                "source": (labels or bag_report.get("lidar", {})).get("source"),
            }
            rows = [objects | bag_report.get("figures", {}) | {"error": bag_report.get("error")}]
            rows += [scores | {"class": name} for name, scores in objects.get("classes", {}).items()]
            writer.writerows(
                {
                    key: escape_cell(cell) if isinstance(cell, str) else cell
                    for key, cell in (common_cells | row).items()
                }
                for row in rows
            )
