"""The depth axis of a distilled model: the ground-contact offset.

The offset is the image distance from a pixel down to where its object meets the ground, and determines a
depth along the pixel's ray. Unlike metric depth it can be estimated from the image alone, wherever the object
is, and it is zero for the floor. Bin `i` is an offset of `(i * step) ** 2` pixels. The last bin stands for
all larger offsets, and has no position.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from delta_perception.cameras import RectifiedCamera
from delta_perception.features import Frustum
from delta_perception.models.lift_splat.config import ModelConfig

DISTILLED_HEAD = "fitted"  # the value of `ModelConfig.head`
FLOOR_CHANNEL, OBSTACLE_CHANNEL, FIRST_CLASS_CHANNEL = range(3)  # the context's channels


def build_contact_frustum(config: ModelConfig) -> Frustum:
    step = config.head_settings["root_drop_step"]
    return replace(config.build_frustum(), projection="contact", depth_start=0.0, depth_step=step)


def compute_contact_points(
    config: ModelConfig, cameras: Sequence[RectifiedCamera], device: torch.device
) -> Tensor:
    """Return the ground contacts `[camera, bin, row, column, 2]`: x and y from the grid's corner, or NaN."""
    frustum = build_contact_frustum(config)
    rows = frustum.row_start + frustum.row_step * torch.arange(frustum.rows, device=device)
    columns = frustum.column_start + frustum.column_step * torch.arange(frustum.columns, device=device)
    pixels = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    contact_offsets = torch.tensor(frustum.compute_depths() ** 2, dtype=torch.float32, device=device)
    contact_offsets[-1] = math.nan
    return torch.stack(
        [
            _project_contacts(camera, pixels, contact_offsets[:, None, None, None], config)
            for camera in cameras
        ]
    )


def _project_contacts(
    camera: RectifiedCamera, pixels: Tensor, contact_offsets: Tensor, config: ModelConfig
) -> Tensor:
    rotation, focal = pixels.new_tensor(camera.rotation), pixels.new_tensor([camera.fx, camera.fy])
    normalized = (pixels - pixels.new_tensor([camera.cx, camera.cy])) / focal
    # Vertical lines converge at the nadir, and end there.
    nadir = -rotation[2]
    down_direction = (nadir[:2] - normalized * nadir[2]) * focal
    steps = contact_offsets / down_direction.norm(dim=-1, keepdim=True).clamp(min=1e-6)
    contacts = normalized + steps * down_direction / focal
    rays = contacts[..., :1] * rotation[:, 0] + contacts[..., 1:] * rotation[:, 1] + rotation[:, 2]
    offsets = rays[..., :2] * (camera.mount_height_m / -rays[..., 2:])
    points = offsets + pixels.new_tensor(camera.position[:2] - config.corner_m)
    return torch.where((rays[..., 2:] < 0) & (steps * nadir[2] <= 1), points, math.nan)
