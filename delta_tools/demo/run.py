"""Writes a bag, starts the two nodes, plays the bag in lock-step, and renders their output."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from PIL import Image

from bev_fusion.result import Detection
from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.cameras import Rig
from delta_perception.models.hub import fetch_model
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.demo.recording import ATTRIBUTION, fetch_wheel, write_bag
from delta_tools.output_directory import stage_output_directory
from delta_tools.preview import PreviewWriter
from delta_tools.preview.scene import PreviewScene
from delta_tools.progress import create_progress_bar
from delta_tools.ros.client import open_ros_client
from delta_tools.ros.environment import build_isolated_environment
from delta_tools.ros.player import BagPlayer
from delta_tools.ros.processes import NodeProcess, get_lock_step_parameter_file

if TYPE_CHECKING:
    from delta_tools.demo.listener import ReceivedOutputs

IMAGE_FILE, VIDEO_FILE, SUMMARY_FILE = "preview.png", "preview.mp4", "summary.txt"
FRAME_STEP = 2  # the recording has 60 frames a second
DEMO_AREA = (-5.0, 4.0, -3.5, 3.5)


@dataclass(frozen=True)
class DemoStep:
    """The measurements and detections of one frame set."""

    latency_s: float
    work_share: float
    objects: list[Detection]


def run_demo(out: Path, *, frame_count: int, model: str, device: str, overwrite: bool) -> str:
    """Write the preview and the summary to the directory `out`, and return the summary."""
    os.environ.update(build_isolated_environment())
    with (
        stage_output_directory(
            out, (IMAGE_FILE, VIDEO_FILE, SUMMARY_FILE), overwrite=overwrite
        ) as staging_directory,
        ExitStack() as stack,
    ):
        temp_directory = Path(stack.enter_context(TemporaryDirectory(prefix="delta_perception_demo_")))
        wheel = fetch_wheel()
        fetch_model(model)  # in this process, so that the download progress is visible
        write_bag(wheel, temp_directory / "bag", frame_count, FRAME_STEP)
        bag = stack.enter_context(Bag(temp_directory / "bag"))
        rig = find_cameras(bag, None)
        print("Starting backbone_node and fusion_node. The first frame set takes longest.", file=sys.stderr)
        nodes = _start_nodes(stack, rig, model, device, temp_directory)
        preview = stack.enter_context(PreviewWriter(staging_directory / VIDEO_FILE, rig.names))
        progress = stack.enter_context(create_progress_bar(frame_count, "frame sets"))
        steps = []
        for outputs, latency_s in _play_bag(stack, bag, rig, nodes):
            image = preview.add_frame(
                outputs.views, outputs.occupancy, outputs.detections, outputs.work_share
            )
            objects = PreviewScene.from_messages(outputs.occupancy, outputs.detections).objects
            steps.append(DemoStep(latency_s, outputs.work_share, objects))
            progress.update()
        Image.fromarray(image).save(staging_directory / IMAGE_FILE)
        summary = _format_summary(steps, len(rig.cameras), out)
        (staging_directory / SUMMARY_FILE).write_text(summary + "\n", encoding="utf-8")
    return summary


def _start_nodes(
    stack: ExitStack, rig: Rig, model: str, device: str, log_directory: Path
) -> list[NodeProcess]:
    topics = [camera.image_topic for camera in rig.cameras]
    lock_step_arguments = ("--params-file", str(get_lock_step_parameter_file()))
    return [
        stack.enter_context(
            NodeProcess(program, parameters, log_directory / f"{program.name}.log", *lock_step_arguments)
        )
        for program, parameters in (
            (BACKBONE_NODE, {"image_topics": topics, "model": model, "device": device}),
            (FUSION_NODE, {"area": DEMO_AREA, "device": device}),
        )
    ]


def _play_bag(
    stack: ExitStack, bag: Bag, rig: Rig, nodes: list[NodeProcess]
) -> Iterator[tuple["ReceivedOutputs", float]]:
    from delta_tools.demo.listener import OutputCollector  # imports torch in parallel with the nodes

    def check_nodes() -> None:
        for node in nodes:
            node.raise_if_exited()

    client = stack.enter_context(open_ros_client("demo", check=check_nodes))
    collector = OutputCollector(client, rig.names)
    start_s = time.monotonic()
    for stamp_ns in BagPlayer(client, bag, rig).play_bag_in_lock_step():
        latency_s = time.monotonic() - start_s
        yield collector.wait_for_outputs(stamp_ns), latency_s
        start_s = time.monotonic()


def _format_summary(steps: list[DemoStep], camera_count: int, out: Path) -> str:
    lines = [
        f"Played {len(steps)} frame sets of {camera_count} cameras through backbone_node and fusion_node."
    ]
    if later_steps := steps[1:]:
        lines.append(
            f"After the first, a frame set took {1e3 * median(step.latency_s for step in later_steps):.0f} "
            f"ms from images to grid, and {1 - mean(step.work_share for step in later_steps):.0%} of the "
            "backbone's work was skipped."
        )
    lines.append(
        "Objects in the last frame set:" if steps[-1].objects else "The last frame set has no objects."
    )
    lines += [
        f"  {box.label} at x = {box.x:.2f} m, y = {box.y:.2f} m, score {box.score:.2f}"
        for box in steps[-1].objects
    ]
    return "\n".join([*lines, f"Image: {out / IMAGE_FILE}", f"Video: {out / VIDEO_FILE}", ATTRIBUTION])
