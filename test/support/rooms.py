"""Depth images of a flat floor with boxes on it, rendered by casting rays."""

import cv2
import numpy as np

from delta_perception.cameras import DepthImage, Frame
from test.support.scenes import SECOND_NS


def make_box(x, y, side, top, bottom=0.0, width=None):
    """Return the minimum and maximum corners `[2, 3]` of an axis-aligned box."""
    half_length, half_width = side / 2, (width or side) / 2
    return np.array([[x - half_length, y - half_width, bottom], [x + half_length, y + half_width, top]])


def render_depth(camera, boxes=()):
    """Return a float32 depth image in metres, with Inf where a ray has no intersection."""
    intrinsics, pose = camera.intrinsics, np.array(camera.ground_from_camera)
    pixels = np.stack(np.meshgrid(np.arange(intrinsics.width), np.arange(intrinsics.height)), -1).astype(
        float
    )
    normalized = cv2.undistortPoints(
        pixels.reshape(-1, 1, 2), intrinsics.matrix, np.array(intrinsics.distortion)
    )
    rays = np.dstack([normalized.reshape(pixels.shape), np.ones(pixels.shape[:2])]) @ pose[:3, :3].T
    origin = pose[:3, 3] - (0, 0, camera.ground_z)
    with np.errstate(divide="ignore"):
        depth = np.where(rays[..., 2] < 0, -origin[2] / rays[..., 2], np.inf)
        for corners in boxes:
            plane_depths = (corners[:, None, None] - origin) / rays
            entry_depth, exit_depth = plane_depths.min(0).max(-1), plane_depths.max(0).min(-1)
            depth = np.where(
                (entry_depth > 0) & (entry_depth <= exit_depth), np.minimum(entry_depth, depth), depth
            )
    return depth.astype(np.float32)


def make_random_image(camera, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(coarse, (camera.intrinsics.width, camera.intrinsics.height))


def make_frame(camera, depth, stamp_ns=SECOND_NS, odometry=None, pixels=None):
    pixels = make_random_image(camera) if pixels is None else pixels
    return Frame(camera, stamp_ns, pixels, "rgb8", None if depth is None else DepthImage(depth), odometry)
