"""Synthetic cameras, and the boxes that an ideal detector would output for them."""

import cv2
import numpy as np
import torch

from delta_perception.cameras import Camera, Intrinsics
from delta_perception.cameras.camera import to_pose
from delta_perception.cameras.rectification import rectify_camera
from delta_perception.features import CameraFeatures, CameraHealth
from delta_perception.geometry.transforms import LINK_FROM_OPTICAL
from delta_perception.models.detection2d.ground_classes import SIZE_PRIORS
from delta_perception.models.detection2d.lifting_kernel import create_box_lifter

INTRINSICS = Intrinsics(640, 480, 520.0, 515.0, 312.0, 247.0)
CLASSES = ("person", "car")
SECOND_NS = 1_000_000_000


def make_camera(
    name="front", position=(0, 0, 2.5), yaw=0, pitch=15, roll=0, intrinsics=INTRINSICS, ground_z=0.0
):
    """Return a camera at `position`. Angles are in degrees; a positive `pitch` points down."""
    rotations = [
        cv2.Rodrigues(rotation_vector)[0] for rotation_vector in np.diag(np.radians([roll, pitch, yaw]))
    ]
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = rotations[2] @ rotations[1] @ rotations[0] @ LINK_FROM_OPTICAL, position
    return Camera(name, intrinsics, to_pose(pose), "world", ground_z)


def make_rectified_camera(*arguments, **options):
    return rectify_camera(make_camera(*arguments, **options), INTRINSICS.height, INTRINSICS.width)


def make_person(x, y, height=1.72):
    """Return ("person", points `[point, 3]`) for a body that is narrow at the feet and the head."""
    ring = np.stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4), np.zeros(8)], -1)
    return "person", np.concatenate(
        [ring * radius + (x, y, z * height) for radius, z in ((0.12, 0), (0.27, 0.6), (0.05, 1))]
    )


def make_car(x, y, along_x):
    length, width, height, _ = SIZE_PRIORS["car"]
    size = (length, width, height) if along_x else (width, length, height)
    corners = np.array(list(np.ndindex(2, 2, 2))) - (0.5, 0.5, 0)
    return "car", corners * size + (x, y, 0)


def project_box(camera, scene_object):
    """Return (left, top, right, bottom) of `scene_object` as fractions of the image size, unclipped."""
    pixels = camera.project_points(scene_object[1] + (0, 0, camera.ground_z))
    return (np.concatenate([pixels.min(0), pixels.max(0)]) + 0.5) / ((camera.width, camera.height) * 2)


def make_box_features(camera, labelled_boxes, device="cpu", stamp_ns=SECOND_NS, probability=0.99):
    probabilities, boxes = torch.zeros(1, 16, len(CLASSES)), torch.full((1, 16, 4), 0.5)
    for query, (label, box) in enumerate(labelled_boxes):
        left, top, right, bottom = np.clip(box, 0, 1)
        probabilities[0, query, CLASSES.index(label)] = probability
        boxes[0, query] = torch.tensor([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
    valid_mask = torch.ones(1, camera.height, camera.width, dtype=torch.bool, device=device)
    lifter = create_box_lifter([camera], valid_mask, CLASSES, CLASSES, 40.0)
    [layer] = lifter.build_layers(lifter.project_boxes(probabilities.to(device), boxes.to(device)))
    return CameraFeatures(camera, stamp_ns, 1, "abc", CLASSES, CameraHealth.OK, layer, "source", stamp_ns, 1)


def make_features(camera, scene_objects, device="cpu", **options):
    boxes = [(scene_object[0], project_box(camera, scene_object)) for scene_object in scene_objects]
    visible_boxes = [(label, box) for label, box in boxes if (box[:2] < 1).all() and (box[2:] > 0).all()]
    return make_box_features(camera, visible_boxes, device, **options)
