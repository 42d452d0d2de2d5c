"""The model configs of BEVDet-R50 and FlashOcc-R50, and their training rig."""

import math
from dataclasses import replace

import numpy as np

from delta_perception.cameras import Camera, Intrinsics
from delta_perception.cameras.camera import to_pose
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.recorded_rig import RecordedRig, RigTolerance
from delta_perception.models.resnet import IMAGENET_MEAN, IMAGENET_STD

OVERLAP_FACTORS = {
    "car": 1.0,
    "truck": 0.7,
    "construction_vehicle": 0.7,
    "bus": 0.4,
    "trailer": 0.55,
    "barrier": 1.1,
    "motorcycle": 1.0,
    "bicycle": 1.0,
    "pedestrian": 1.5,
    "traffic_cone": 3.5,
}
FLOOR_CLASSES = ("driveable_surface", "other_flat", "sidewalk", "terrain")

BEVDET = ModelConfig(
    classes=tuple(OVERLAP_FACTORS),
    picture="cropped",
    input_size=(256, 704),
    # The authors normalise blue with ImageNet's statistics for red, and red with those for blue.
    mean=IMAGENET_MEAN[::-1],
    deviation=IMAGENET_STD[::-1],
    block="bottleneck",
    trunk_width=64,
    trunk_blocks=(3, 4, 6, 3),
    stride=16,
    neck_channels=256,
    context_channels=64,
    depth_start_m=1.0,
    depth_step_m=1.0,
    depth_bins=59,
    sampling="ends",
    corner_m=(-51.2, -51.2),
    cell_size_m=0.8,
    grid_size=(128, 128),
    heights_m=(-5.0, 3.0),
    rounding="truncate",
    bev_channels=(128, 256, 512),
    bev_output_channels=256,
    head="boxes",
    head_settings={
        "channels": 64,
        "max_boxes": 500,
        "max_overlap": 0.2,
        "overlap_factors": list(OVERLAP_FACTORS.values()),
    },
)
FLASHOCC = replace(
    BEVDET,
    classes=("others", *sorted(OVERLAP_FACTORS), *FLOOR_CLASSES, "manmade", "vegetation"),
    depth_step_m=0.5,
    depth_bins=88,
    corner_m=(-40.0, -40.0),
    cell_size_m=0.4,
    grid_size=(200, 200),
    heights_m=(-1.0, 5.4),
    head="voxels",
    head_settings={"levels": 16, "floor_classes": list(FLOOR_CLASSES)},
)
MODEL_CONFIGS = {"BEVDet-R50": BEVDET, "FlashOcc-R50": FLASHOCC}

# Training rotates, scales and crops the images, so the models tolerate a similar camera layout.
PUBLISHED_RIG_TOLERANCE = RigTolerance(shift_m=2.0, height_m=0.4, turn_deg=20.0, field_of_view_deg=12.0)


def _create_roof_camera(name: str, x: float, y: float, yaw_deg: float, focal: float = 1260.0) -> Camera:
    cos, sin = math.cos(math.radians(yaw_deg)), math.sin(math.radians(yaw_deg))
    pose = np.array([[sin, 0, cos, x], [-cos, 0, sin, y], [0, -1, 0, 1.55], [0, 0, 0, 1]])
    return Camera(name, Intrinsics(1600, 900, focal, focal, 800.0, 480.0), to_pose(pose), "base_link")


# Rounded positions, relative to the centre of the rear axle.
NUSCENES_RIG = RecordedRig(
    (
        _create_roof_camera("CAM_FRONT", 1.7, 0.0, 0),
        _create_roof_camera("CAM_FRONT_LEFT", 1.5, 0.5, 55),
        _create_roof_camera("CAM_FRONT_RIGHT", 1.5, -0.5, -55),
        _create_roof_camera("CAM_BACK_LEFT", 1.0, 0.5, 110),
        _create_roof_camera("CAM_BACK_RIGHT", 1.0, -0.5, -110),
        _create_roof_camera("CAM_BACK", 0.0, 0.0, 180, focal=800.0),
    ),
    PUBLISHED_RIG_TOLERANCE,
)
