"""Runs `delta-perception evaluate` on the labelled recordings: sparse and dense, normal and dimmed.

    python benchmark/accuracy.py --data DATA --device cuda --jobs 8

Each run is a separate process, with default settings except the area. docs/accuracy.md has the method.
"""

import argparse
import json
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import create_argument_parser, get_model_options, print_header, print_row, run_command

from delta_tools.evaluation.summary_metrics import METRICS, format_metric
from test.support.recordings import DATASETS, Recording, make_recording

BRIGHTNESS = {"normal": 1.0, "dimmed": 0.1}
MODES = {"sparse": [], "dense": ["--dense"]}
REPORTED_METRICS = (
    "moda",
    "modp",
    "precision",
    "recall",
    "map",
    "occupancy_iou",
    "false_free_rate",
    "work_skipped",
)


def parse_arguments() -> argparse.Namespace:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--scenes", nargs="+", choices=DATASETS, default=["terrace", "plaza", "nuscenes"])
    parser.add_argument("--light", nargs="+", choices=BRIGHTNESS, default=list(BRIGHTNESS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent runs")
    parser.add_argument("--start", type=int, default=0, help="the first frame set")
    parser.add_argument("--frames", type=int, help="frame sets per scene; all by default")
    parser.add_argument("--out", type=Path, help="a new directory for each run's reports")
    return parser.parse_args()


def evaluate_recording(
    arguments: argparse.Namespace, recording_future: Future[Recording], mode: str, output_directory: Path
) -> list[object]:
    """Return the table cells from the `Frame sets` column onward, or no cells if the command fails."""
    recording = recording_future.result()
    options = [*recording.scoring_options, *MODES[mode], *get_model_options(arguments)]
    if not run_command("evaluate", recording.bag, "--out", output_directory, *options, jobs=arguments.jobs):
        return []
    [report] = json.loads((output_directory / "report.json").read_text())["bags"]
    objects, metrics = report["labels"]["objects"], report["figures"]
    print(
        f"{output_directory.name}: MODA {objects['moda']:.3f}; {objects['misses']} missed, "
        f"{objects['false_positives']} false; "
        f"{report['timings']['total_s']:.0f} s on {report['device']}.",
        *report["warnings"],
        file=sys.stderr,
        flush=True,
    )
    scores = (format_metric(name, metrics[name]) if name in metrics else "" for name in REPORTED_METRICS)
    return [report["frame_sets"], objects["labels"], f"{recording.max_distance_m:g} m", *scores]


def main() -> None:
    arguments = parse_arguments()
    with (
        TemporaryDirectory() as temporary_directory,
        ThreadPoolExecutor() as recording_executor,
        ThreadPoolExecutor(arguments.jobs) as evaluation_executor,
    ):
        recordings = {
            (scene, light): recording_executor.submit(
                make_recording,
                arguments.data,
                scene,
                Path(temporary_directory, f"{scene}-{light}"),
                start=arguments.start,
                count=arguments.frames,
                brightness=BRIGHTNESS[light],
            )
            for scene, light in product(arguments.scenes, arguments.light)
        }
        results_directory = arguments.out or Path(temporary_directory)
        runs = {
            (*key, mode): evaluation_executor.submit(
                evaluate_recording,
                arguments,
                recording_future,
                mode,
                results_directory / "-".join((*key, mode)),
            )
            for (key, recording_future), mode in product(recordings.items(), arguments.modes)
        }
        rows = {key: run.result() for key, run in runs.items()}
    print_header(
        "Scene",
        "Light",
        "Mode",
        "Frame sets",
        "Labels",
        "Within",
        *(METRICS[name].title for name in REPORTED_METRICS),
    )
    for key, row in rows.items():
        print_row(*key, *(row or ["failed"]))
    sys.exit(not all(rows.values()))


if __name__ == "__main__":
    main()
