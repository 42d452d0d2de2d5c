"""Times the synchronizer and both stages, from the last image of a set to the result, without ROS.

    python benchmark/stages.py DATA [--cameras 1 6 12 24] [--jpeg] [--depth] [--profile]

The cameras form a ring. Each plays `plaza`, upscaled to 1600x900, from a different start frame.
"""

import argparse
import cProfile
import os
import pstats
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import torch

from bev_fusion.pipeline import PerceptionPipeline
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Rig, RigCamera, load_rig
from delta_perception.cameras.camera import to_pose
from delta_perception.settings import BackboneSettings
from delta_perception.sync.sensor_input import StreamKey, StreamKind
from delta_perception.sync.synchronizer import FrameSetSynchronizer

WIDTH, HEIGHT = 1600, 900
DEPTH_SIZE = 848, 477
PERIOD_NS = 33_333_333
IMAGE_GAP_S = 0.001  # approximately the time that a node takes to receive an image
CLIP_FRAMES = 200
WARM_UP_SETS = 5


def make_ring_rig(directory: Path, camera_count: int, with_depth: bool) -> Rig:
    [camera] = load_rig(directory / "calibration.json").calibrated()
    intrinsics = camera.intrinsics.scale_axes(
        WIDTH / camera.intrinsics.width, HEIGHT / camera.intrinsics.height, WIDTH, HEIGHT
    )
    cameras = []
    for camera_index in range(camera_count):
        rotation = np.eye(4)
        rotation[:3, :3] = cv2.Rodrigues(np.array([0, 0, 2 * np.pi * camera_index / camera_count]))[0]
        pose = to_pose(rotation @ camera.ground_from_camera)
        cameras.append(
            RigCamera(
                f"c{camera_index}",
                intrinsics=intrinsics,
                ground_from_camera=pose,
                depth_topic="depth" * with_depth,
            )
        )
    return Rig(tuple(cameras))


def make_raw_fields(pixels: np.ndarray, encoding: str) -> dict[str, Any]:
    size = {"height": pixels.shape[0], "width": pixels.shape[1], "step": pixels.strides[0]}
    return {**size, "encoding": encoding, "is_bigendian": False, "data": pixels.data}


def load_clip(directory: Path, as_jpeg: bool) -> list[dict[str, Any]]:
    video = cv2.VideoCapture(str(directory / "view001.avi"))
    images = (cv2.resize(video.read()[1], (WIDTH, HEIGHT)) for _ in range(CLIP_FRAMES))
    if as_jpeg:
        return [{"format": "jpeg", "data": cv2.imencode(".jpg", image)[1].data} for image in images]
    return [make_raw_fields(image, "bgr8") for image in images]


def make_message(fields: dict[str, Any], stamp_ns: int) -> Any:
    stamp = SimpleNamespace(sec=stamp_ns // 10**9, nanosec=stamp_ns % 10**9)
    return SimpleNamespace(header=SimpleNamespace(stamp=stamp, frame_id=""), **fields)


def benchmark_rig(rig: Rig, images: list[dict[str, Any]], options: argparse.Namespace) -> str:
    settings = BackboneSettings(model=options.model, max_depth_m=40.0)
    pipeline = PerceptionPipeline(settings, FusionSettings(model=options.model), rig.names)
    backbone = pipeline.backbone
    synchronizer, profile = FrameSetSynchronizer(rig, settings, backbone.upload), cProfile.Profile()
    generator, times, object_counts, work_shares = np.random.default_rng(0), [], [], []
    for set_index in range(WARM_UP_SETS + options.sets):
        stamp_ns = (set_index + 1) * PERIOD_NS
        for index, name in enumerate(rig.names):
            if options.depth:
                depth = generator.integers(15_000, 35_000, DEPTH_SIZE[::-1], np.uint16)
                synchronizer.add_message(
                    StreamKey(name, StreamKind.DEPTH),
                    make_message(make_raw_fields(depth, "16UC1"), stamp_ns),
                    stamp_ns,
                )
            fields = images[
                (set_index + index * (CLIP_FRAMES - options.sets) // len(rig.names)) % CLIP_FRAMES
            ]
            time.sleep(IMAGE_GAP_S)
            timestamps = [time.perf_counter()]
            message_sets = synchronizer.add_message(
                StreamKey(name, StreamKind.COLOUR), make_message(fields, stamp_ns), stamp_ns
            )
        if options.profile and set_index >= WARM_UP_SETS:
            profile.enable()
        frame_set, _ = synchronizer.decode_messages(message_sets[0])
        timestamps.append(time.perf_counter())
        output = pipeline.process(frame_set)
        timestamps += [timestamps[-1] + output.backbone_s, time.perf_counter()]
        features, result = output.backbone.features, output.result
        profile.disable()
        times.append([*np.diff(timestamps), timestamps[-1] - timestamps[0]])
        object_counts.append(sum(len(camera.model_layer.pixels) for camera in features))  # type: ignore[union-attr, misc]
        work_shares.append(output.backbone.work_share)
    if options.profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats(70)
    times_ms = 1e3 * np.array(times[WARM_UP_SETS:])
    peak_memory_mib = torch.cuda.max_memory_allocated() / 2**20 if backbone.device.type == "cuda" else 0
    metrics = (*np.median(times_ms, 0), np.percentile(times_ms[:, -1], 99))
    return (
        f"| {len(rig.names)} | {' | '.join(f'{value:.2f}' for value in metrics)} | "
        f"{np.median(work_shares):.0%} | {np.median(object_counts):.0f} | "
        f"{result.grid.columns}x{result.grid.rows} | {peak_memory_mib:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains plaza")
    parser.add_argument("--cameras", type=int, nargs="+", default=[1, 6, 12, 24])
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--model", default=os.environ.get("DELTA_PERCEPTION_MODEL", BackboneSettings().model))
    parser.add_argument("--jpeg", action="store_true", help="send JPEG, not bgr8")
    parser.add_argument("--depth", action="store_true", help="give every camera 848x477 random depth")
    parser.add_argument("--profile", action="store_true", help="print a profile of the host time")
    options = parser.parse_args()
    images = load_clip(options.data / "plaza", options.jpeg)
    print("| Cameras | Sync, ms | Backbone | Fusion | All | All, p99 | Work | Boxes | Grid | GPU MiB |")
    for camera_count in options.cameras:
        print(
            benchmark_rig(
                make_ring_rig(options.data / "plaza", camera_count, options.depth), images, options
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
