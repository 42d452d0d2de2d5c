"""Fits a model to the start of each recording, with no labels, and scores it on the rest.

    python benchmark/fit_accuracy.py --data DATA --device cuda --out MODELS

A model that already exists in MODELS is only scored. docs/accuracy.md has the method.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from commands import create_argument_parser, get_model_options, print_header, print_row, run_command

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.grid import FREE, OCCUPIED
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneStage
from delta_perception.settings import BackboneSettings
from delta_tools.fitting.request import DEFAULT_BACKBONE_WEIGHTS
from delta_tools.fitting.surfaces import SurfaceLabeller
from delta_tools.metrics.occupancy import OccupancyMetrics
from test.support.recordings import make_recording
from test.support.simulated_rig import AREA, SimulatedRig, degrade_images

FRAME_SETS = {"terrace": 300, "plaza": 795}
SIMULATED_FRAME_SETS, SIMULATED_TEST_SETS = 300, 96
# Name: (the rig, the arguments of degrade_images).
HELD_OUT_SCENES = {
    "new objects": (SimulatedRig(layout_seed=1), {}),
    "new objects and floor": (SimulatedRig(layout_seed=2, floor_seed=1), {}),
    "new objects, at dusk": (SimulatedRig(layout_seed=1), {"brightness": 0.5, "noise": 8}),
    "new objects, blurred by 3": (SimulatedRig(layout_seed=1), {"brightness": 1, "noise": 1.5, "blur": 3}),
    "new objects, blurred by 8": (SimulatedRig(layout_seed=1), {"brightness": 1, "noise": 1.5, "blur": 8}),
}


def write_training_bag(data_directory: Path, scene: str, bag: Path) -> list[object]:
    """Write the training bag of `scene`, and return the arguments that `fit` needs for it."""
    if scene == "simulated":
        return [SimulatedRig().write_bag(bag, SIMULATED_FRAME_SETS), "--area", *AREA, "--classes", "person"]
    return [bag, *make_recording(data_directory, scene, bag, count=FRAME_SETS[scene] * 2 // 3).area_option]


def fit_model(arguments: argparse.Namespace, scene: str, model: Path, temporary_directory: Path) -> None:
    fit_arguments = write_training_bag(arguments.data, scene, temporary_directory / f"{scene}-start")
    start = time.perf_counter()
    if not run_command(
        "fit", *fit_arguments, "--out", model, "--trunk", arguments.trunk, *get_model_options(arguments)
    ):
        raise SystemExit(1)
    print(f"{scene}: the fit command took {time.perf_counter() - start:.0f} s.", flush=True)


def score_people(arguments: argparse.Namespace, scene: str, model: Path, temporary_directory: Path) -> None:
    held_out = make_recording(
        arguments.data, scene, temporary_directory / f"{scene}-end", start=FRAME_SETS[scene] * 2 // 3
    )
    fitted_options = ["--device", arguments.device, "--model", model]
    runs = {
        "fitted": fitted_options,
        "fitted, dense": [*fitted_options, "--dense"],
        "teacher": [*get_model_options(arguments), "--dense"],
    }
    print_header("Scene", "Model", "Labels", "MODA", "MODP", "Precision", "Recall", "Work skipped")
    for name in arguments.runs or runs:
        output_directory = temporary_directory / f"{scene}-{name}"
        if not run_command(
            "evaluate", held_out.bag, "--out", output_directory, *held_out.scoring_options, *runs[name]
        ):
            raise SystemExit(1)
        [report] = json.loads((output_directory / "report.json").read_text())["bags"]
        metrics = (report["figures"][key] for key in ("moda", "modp", "precision", "recall", "work_skipped"))
        print_row(scene, name, report["labels"]["objects"]["labels"], *(f"{value:.3f}" for value in metrics))


def score_occupancy(model: Path, device: str) -> None:
    """Score occupancy predicted from colour images only, against two sources of ground truth.

    Exact depth covers only the surfaces visible to a camera; footprints also include occluded cells.
    """
    settings = BackboneSettings(model=str(model), device=device)
    backbone = BackboneStage(settings, [camera.name for camera in SimulatedRig().cameras])
    fusion = FusionStage(FusionSettings(model=str(model), device=device, learned_free_space=True))
    print_header("Scene", "Ground truth", "Obstacle cells", "Occupancy IoU", "False free rate", "Free recall")
    for name, (rig, degradation) in HELD_OUT_SCENES.items():
        scorers = {"exact depth": OccupancyMetrics(), "footprints": OccupancyMetrics()}
        for frame_index in range(SIMULATED_TEST_SETS):
            frame_set = rig.render_frame_set(frame_index)
            features = backbone.process(
                degrade_images(frame_set, **degradation) if degradation else frame_set
            )
            result, cameras = (
                fusion.process(features),
                [camera_features.camera for camera_features in features],
            )
            if not frame_index:
                labeller = SurfaceLabeller(cameras, result.grid, settings)
            depth_labels = labeller(
                list(rig.render_frame_set(frame_index, with_depth=True).frames.values()), None
            )[1]
            footprints = np.where(rig.compute_footprints(frame_index, result.grid), OCCUPIED, FREE).astype(
                np.uint8
            )
            for scorer, ground_truth in zip(scorers.values(), (depth_labels, footprints), strict=True):
                scorer.add_frame(
                    result, ground_truth, tuple(tuple(camera.position[:2]) for camera in cameras)
                )
        for source, scorer in scorers.items():
            summary = scorer.get_summary()
            rates = (f"{summary[key]:.2%}" for key in ("false_free_rate", "free_recall"))
            print_row(name, source, summary["occupied_cells"], f"{summary['occupancy_iou']:.3f}", *rates)


def main() -> None:
    parser, scenes = create_argument_parser(__doc__), [*FRAME_SETS, "simulated"]
    parser.add_argument("--scenes", nargs="+", choices=scenes, default=scenes)
    parser.add_argument("--runs", nargs="+", choices=["fitted", "fitted, dense", "teacher"])
    parser.add_argument("--trunk", default=DEFAULT_BACKBONE_WEIGHTS)
    parser.add_argument("--out", type=Path, help="a directory in which to keep the models")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        for scene in arguments.scenes:
            model = (arguments.out or Path(directory)) / f"{scene}.safetensors"
            if not model.exists():
                fit_model(arguments, scene, model, Path(directory))
            if scene == "simulated":
                score_occupancy(model, arguments.device)
            else:
                score_people(arguments, scene, model, Path(directory))


if __name__ == "__main__":
    main()
