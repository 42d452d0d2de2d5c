"""Deterministic images of boxes that move on a checkered floor.

The files in data/ were computed from these images, so a change to them invalidates the expected values.
"""

import numpy as np

WIDTH, HEIGHT, FOCAL_LENGTH = 128, 96, 106.0
START_NS, PERIOD_NS = 1_700_000_000_000_000_000, 100_000_000
# Position in metres, pitch and yaw in degrees.
CAMERA_POSES = {"east": ((4.6, 1.6, 3.2), 35, -160), "south": ((-1.8, -4.4, 3.0), 35, 68)}
BOX_SIZE_M = np.array([0.8, 0.8, 0.9])
BOX_COLORS = ((220, 40, 40), (40, 60, 220))


def build_rig_config():
    """Return the content of the scene's rig file."""
    intrinsics = [FOCAL_LENGTH, 0, (WIDTH - 1) / 2, 0, FOCAL_LENGTH, (HEIGHT - 1) / 2, 0, 0, 1]
    cameras = [
        {"name": name, "width": WIDTH, "height": HEIGHT, "K": intrinsics}
        | {"position": position, "roll_pitch_yaw_deg": [0, pitch_deg, yaw_deg]}
        for name, (position, pitch_deg, yaw_deg) in CAMERA_POSES.items()
    ]
    return {"cameras": cameras}


def compute_box_centers(frame_index):
    """Return the centres in metres, `[box, xyz]`."""
    phases = frame_index * np.array([[0.071, 0.047], [0.053, 0.083]]) + [[0.5, 2.4], [3.7, 5.5]]
    return np.column_stack([np.sin(phases) * (2.0, 1.7), np.full(2, BOX_SIZE_M[2] / 2)])


def render_images(camera_name, frame_index):
    """Return the uint8 RGB image `[row, column, 3]` and the uint16 depth in millimetres `[row, column]`."""
    position, pitch_deg, yaw_deg = CAMERA_POSES[camera_name]
    pitch, yaw = np.radians([pitch_deg, yaw_deg])
    forward = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), -np.sin(pitch)])
    right = np.array([np.sin(yaw), -np.cos(yaw), 0])
    rows, columns = np.mgrid[:HEIGHT, :WIDTH][..., None]
    offsets = (columns - (WIDTH - 1) / 2) * right + (rows - (HEIGHT - 1) / 2) * np.cross(forward, right)
    rays = forward + offsets / FOCAL_LENGTH

    depth_m = -position[2] / rays[..., 2]
    floor_points = position + rays * depth_m[..., None]
    image = np.floor(floor_points[..., :2]).sum(-1, keepdims=True) % 2 * 40 + (110, 115, 105)
    for center, color in zip(compute_box_centers(frame_index), BOX_COLORS, strict=True):
        entries, exits = (
            (center + side * np.sign(rays) * BOX_SIZE_M / 2 - position) / rays for side in (-1, 1)
        )
        is_visible = entries.max(-1) < np.minimum(exits.min(-1), depth_m)
        depth_m[is_visible] = entries.max(-1)[is_visible]
        image[is_visible] = np.outer(np.take([0.5, 0.75, 1], entries.argmax(-1)[is_visible]), color)
    return image.astype(np.uint8), (depth_m * 1000).round().astype(np.uint16)
