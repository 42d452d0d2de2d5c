"""Measures the accuracy of free space from measured depth, on `room_rgbd` and `nuscenes`.

    python -m benchmark.free_space DATA

On nuscenes a random half of the lidar points becomes the cameras' depth, and the rest is the ground truth.
"""

import json
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.result import FusionResult
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneStage
from delta_perception.cameras import Camera, DepthImage, Frame, FrameSet, load_rig
from delta_perception.settings import BackboneSettings
from test.support.reference_occupancy import compare_grid_with_reference, unproject_depth


def compute_features(frames: list[Frame], **settings: Any) -> Any:
    backbone = BackboneStage(
        BackboneSettings(dense=True, **settings), [frame.camera.name for frame in frames]
    )
    return backbone.process(FrameSet(1, {frame.camera.name: frame for frame in frames}))


def print_result(name: str, result: FusionResult, points: np.ndarray, min_floor_points: int = 10) -> None:
    obstacle_count, false_free_count, floor_count, free_floor_count = compare_grid_with_reference(
        result, points, min_floor_points
    )
    print(
        f"| {name} | {result.grid.cell_size} m | {false_free_count} of {obstacle_count} "
        f"({false_free_count / obstacle_count:.2%}) | "
        f"{free_floor_count} of {floor_count} ({free_floor_count / max(floor_count, 1):.1%}) "
        f"with {min_floor_points} or more points |"
    )


def evaluate_room(directory: Path) -> None:
    entries = json.loads((directory / "calibration.json").read_bytes())["cameras"]
    for camera, entry in zip(load_rig(directory / "calibration.json").calibrated(), entries, strict=True):
        colour, depth = (
            np.asarray(cv2.imread(str(directory / f"{camera.name}_{modality}.png"), cv2.IMREAD_UNCHANGED))
            for modality in ("color", "depth")
        )
        features = compute_features([Frame(camera, 1, colour, "bgr8", DepthImage(depth))])
        for cell_size in (0.1, 0.05):
            result = FusionStage(FusionSettings(area=(0, 10, -6, 6), cell_size_m=cell_size)).process(features)
            print_result(f"room_rgbd {camera.name}", result, unproject_depth(depth / 1000, entry))


def project_points_to_image(points: np.ndarray, camera: Camera) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's pixel, its depth in metres, and whether it is inside the image."""
    pose, intrinsics = np.array(camera.ground_from_camera), camera.intrinsics
    camera_points = (points - pose[:3, 3]) @ pose[:3, :3]
    pixels = intrinsics.project_points(camera_points).round()
    return (
        pixels,
        camera_points[:, 2],
        ((pixels >= 0) & (pixels < (intrinsics.width, intrinsics.height))).all(1),
    )


def render_lidar_depth(points: np.ndarray, camera: Camera) -> DepthImage:
    pixels, depths_m, in_image = project_points_to_image(points, camera)
    depth = np.full((camera.intrinsics.height, camera.intrinsics.width), np.inf, np.float32)
    np.minimum.at(depth, tuple(pixels[in_image].astype(int).T[::-1]), depths_m[in_image])
    return DepthImage(depth)


def evaluate_nuscenes(directory: Path) -> None:
    points = np.load(directory / "lidar_xyzi.npy")[:, :3].astype(float)
    points = points[np.random.default_rng(0).permutation(len(points))]
    frames = [
        Frame(
            camera,
            1,
            np.asarray(cv2.imread(str(directory / f"{camera.name}.jpg"))),
            "bgr8",
            render_lidar_depth(points[::2], camera),
        )
        for camera in load_rig(directory / "calibration.json").calibrated()
    ]
    features = compute_features(frames, max_depth_m=45.0)
    ground_truth = points[1::2]
    in_view = np.any([project_points_to_image(ground_truth, frame.camera)[2] for frame in frames], 0)
    for cell_size in (0.2, 0.5):
        result = FusionStage(FusionSettings(area=(-30, 30, -30, 30), cell_size_m=cell_size)).process(features)
        print_result("nuscenes", result, ground_truth)
        print_result(
            "nuscenes, in a camera's view", result, ground_truth[in_view], 10 if cell_size > 0.2 else 3
        )


if __name__ == "__main__":
    print("| Scene | Cell | Obstacle cells marked free | Floor cells marked free |")
    evaluate_room(Path(sys.argv[1]) / "room_rgbd")
    evaluate_nuscenes(Path(sys.argv[1]) / "nuscenes")
