"""Times each user-facing interface in a new process, on inputs that were not used for tuning.

python -m benchmark.interfaces --data DATA --device cuda [--cases small large depth] [--frames N]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

from benchmark.commands import create_argument_parser, get_model_options, print_header, print_row, run_command
from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.cameras import load_rig
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.program import NodeProgram
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.fitting.request import DEFAULT_BACKBONE_WEIGHTS
from delta_tools.ros.environment import build_isolated_environment
from delta_tools.ros.perception_node import PERCEPTION_NODE
from delta_tools.ros.processes import NodeProcess, get_lock_step_parameter_file
from test.support.lift_splat_models import generate_checkpoint
from test.support.simulated_rig import SimulatedRig

NamedRuns = Iterator[tuple[str, Callable[[], bool]]]

PAN_PIXELS_PER_FRAME = 2  # simulates a panning camera
PYTHON_API_PROGRAM = """
import sys
from functools import partial
from itertools import cycle
from pathlib import Path
from delta_perception.runtime import set_up_runtime

set_up_runtime()
from bev_fusion.pipeline import PerceptionPipeline
from bev_fusion.settings import FusionSettings
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import BagFrames

path, model, device = sys.argv[1:]
with Bag(Path(path)) as bag:
    rig, settings = find_cameras(bag, None), BackboneSettings(model=model, device=device)
    pipeline = PerceptionPipeline(settings, FusionSettings(model=model, device=device), rig.names)
    for frame_set in BagFrames(bag, rig, settings).read():
        pipeline.process(frame_set)
"""


def write_small_case(data_directory: Path, directory: Path, frame_count: int) -> list[object]:
    """Write the images of this case, and return the `make-bag` arguments for them, as every case does."""
    image_paths = sorted((data_directory / "kitti/image_02").iterdir())
    for frame_index, image_path in zip(range(frame_count), cycle(image_paths + image_paths[-2:0:-1])):
        (directory / f"{frame_index}{image_path.suffix}").symlink_to(image_path.resolve())
    return [directory, "--rig", data_directory / "kitti/calibration.json"]


def write_large_case(data_directory: Path, directory: Path, frame_count: int) -> list[object]:
    rig = data_directory / "nuscenes/calibration.json"
    for name in load_rig(rig).names:
        (directory / name).mkdir()
        image = cv2.imread(str(data_directory / f"nuscenes/{name}.jpg"))
        for frame_index in range(frame_count):
            cv2.imwrite(
                str(directory / name / f"{frame_index}.jpg"),
                np.roll(image, PAN_PIXELS_PER_FRAME * frame_index, 1),
            )
    return [directory, "--rig", rig]


def write_depth_case(data_directory: Path, directory: Path, frame_count: int) -> list[object]:
    rig, arguments, cameras = SimulatedRig(layout_seed=7, floor_seed=3, image_size=(720, 960)), [], []
    for camera in rig.cameras:
        intrinsics, name = camera.intrinsics, camera.name
        calibration = {
            "width": intrinsics.width,
            "height": intrinsics.height,
            "K": intrinsics.matrix.tolist(),
        }
        cameras.append({"name": name, **calibration, "ground_from_camera": camera.ground_from_camera})
        arguments += [f"{name}={directory / name}", "--depth", f"{name}={directory / name}-depth"]
    for frame_index in range(frame_count):
        for name, frame in rig.render_frame_set(frame_index, with_depth=True).frames.items():
            for subdirectory, pixels in (
                (name, frame.pixels[..., ::-1]),
                (f"{name}-depth", frame.depth.values),
            ):
                (directory / subdirectory).mkdir(exist_ok=True)
                cv2.imwrite(str(directory / subdirectory / f"{frame_index}.png"), pixels)
    (directory / "rig.json").write_text(json.dumps({"cameras": cameras}))
    return [*arguments, "--rig", directory / "rig.json"]


def run_nodes(programs: list[NodeProgram], bag: Path, model: str, device: str) -> bool:
    with Bag(bag) as bag_reader:
        cameras = find_cameras(bag_reader, None).cameras
    parameters = {
        "model": model,
        "device": device,
        "image_topics": [camera.image_topic for camera in cameras],
    }
    if any(camera.depth_topic for camera in cameras):
        parameters["depth_topics"] = [camera.depth_topic for camera in cameras]
    os.environ.update(build_isolated_environment())
    with ExitStack() as stack:
        for program in programs:
            arguments = bag.with_name(program.name), "--params-file", str(get_lock_step_parameter_file())
            stack.enter_context(NodeProcess(program, program.filter_parameters(parameters), *arguments))
        return run_command("play", bag)


def generate_inference_runs(bag: Path, model: str, device: str) -> NamedRuns:
    options = "--model", model, "--device", device
    replay = "replay", bag, "--out", bag.with_name("replay"), "--overwrite", *options
    api = [sys.executable, "-c", PYTHON_API_PROGRAM, str(bag), model, device]
    run_command(*replay, "--no-preview", "--max-frames", 1)  # warms the caches
    yield "`replay`, one frame set", partial(run_command, *replay, "--no-preview", "--max-frames", 1)
    yield "the stages from Python", lambda: not subprocess.run(api, check=False).returncode
    yield "`replay --no-preview`", partial(run_command, *replay, "--no-preview")
    yield "`replay`", partial(run_command, *replay)
    yield (
        "`evaluate`",
        partial(run_command, "evaluate", bag, "--out", bag.with_name("scores"), "--overwrite", *options),
    )
    yield "`perception_node`", partial(run_nodes, [PERCEPTION_NODE], bag, model, device)
    yield "two nodes", partial(run_nodes, [BACKBONE_NODE, FUSION_NODE], bag, model, device)


def generate_command_runs(
    source_arguments: list[object], directory: Path, arguments: argparse.Namespace
) -> NamedRuns:
    bag, fitted_model, device = directory / "bag", directory / "fitted.safetensors", arguments.device
    yield "`make-bag`", partial(run_command, "make-bag", *source_arguments, "--out", bag)
    yield "`doctor`", partial(run_command, "doctor", bag, "--out", directory / "doctor")
    yield from generate_inference_runs(bag, arguments.model or BackboneSettings.model, device)
    if arguments.training:
        options = get_model_options(arguments)
        yield "`tune`", partial(run_command, "tune", bag, "--out", directory / "tuned.safetensors", *options)
        yield (
            "`fit`",
            partial(run_command, "fit", bag, "--out", fitted_model, "--trunk", arguments.trunk, *options),
        )
    if fitted_model.exists():
        yield from (
            (f"{name}, fitted", run) for name, run in generate_inference_runs(bag, str(fitted_model), device)
        )


def generate_import_runs(directory: Path) -> NamedRuns:
    torch.save(generate_checkpoint("BEVDet-R50"), source := directory / "bevdet.pth")
    yield (
        "`import-checkpoint`",
        partial(run_command, "import-checkpoint", source, "--out", directory / "model"),
    )


def print_times(case: str, runs: NamedRuns) -> None:
    for name, run in runs:
        start = time.perf_counter()
        succeeded = run()
        print_row(case, name, f"{time.perf_counter() - start:.1f}", "" if succeeded else "failed")


def main() -> None:
    parser = create_argument_parser(__doc__)
    case_writers = {"small": write_small_case, "large": write_large_case, "depth": write_depth_case}
    cases = [*case_writers, "checkpoint"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--no-training", dest="training", action="store_false", help="without tune and fit")
    parser.add_argument("--trunk", default=DEFAULT_BACKBONE_WEIGHTS)
    arguments = parser.parse_args()
    print_header("Case", "Feature", "Seconds", "")
    for case in arguments.cases:
        with TemporaryDirectory() as image_directory, TemporaryDirectory() as results_directory:
            if case in case_writers:
                source_arguments = case_writers[case](arguments.data, Path(image_directory), arguments.frames)
                print_times(case, generate_command_runs(source_arguments, Path(results_directory), arguments))
            else:
                print_times(case, generate_import_runs(Path(results_directory)))


if __name__ == "__main__":
    main()
