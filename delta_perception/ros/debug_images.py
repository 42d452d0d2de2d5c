"""Publishes each camera's network input and change mask. Does no work without a subscriber."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from sensor_msgs.msg import Image

from delta_perception.interfaces import Fields, build_header_fields
from delta_perception.ros.conversion import build_ros_message
from delta_perception.ros.node import StageNode

if TYPE_CHECKING:
    from delta_perception.backbone_stage import BackboneStage, CameraView
    from delta_perception.features import CameraFeatures

CHANGES_TOPIC = "debug/changes"
TILE_WIDTH, TILE_HEIGHT = 384, 256
HALF_TINT = np.array([127, 50, 0], np.uint8)


def get_debug_topics(camera: str) -> tuple[str, str]:
    """Return the topics of `camera`'s rectified image and of its change mask."""
    token = re.sub(r"[^A-Za-z0-9]+", "_", camera).strip("_")
    if not token[:1].isalpha():
        token = f"camera_{token}".rstrip("_")
    return f"debug/{token}/levelled", f"debug/{token}/changed"


class DebugImagePublisher:
    """Publishes each camera's debug images, and a mosaic of all cameras on CHANGES_TOPIC."""

    def __init__(self, node: StageNode, cameras: Iterable[str]) -> None:
        self._publishers: dict[str, list[Any]] = {
            camera: [node.add_publisher(Image, topic) for topic in get_debug_topics(camera)]
            for camera in cameras
        }
        self._mosaic_publisher = node.add_publisher(Image, CHANGES_TOPIC)
        self._tiles: dict[str, np.ndarray] = {}

    def publish(self, stage: "BackboneStage", frames: Sequence["CameraFeatures"]) -> None:
        mosaic_requested = self._mosaic_publisher.get_subscription_count()
        for frame in frames:
            name = frame.camera.name
            image_publisher, mask_publisher = self._publishers[name]
            if (
                camera_requested := image_publisher.get_subscription_count()
                or mask_publisher.get_subscription_count()
            ):
                view, header = stage.get_camera_view(name), _build_header(frame)
                image_publisher.publish(_build_image_message(header, view.pixels, "rgb8"))
                mask_publisher.publish(_build_image_message(header, view.changed * np.uint8(255), "mono8"))
            if mosaic_requested:
                self._tiles[name] = _render_tile(view if camera_requested else stage.get_camera_view(name))
        if mosaic_requested:
            self._mosaic_publisher.publish(
                _build_image_message(_build_header(frames[0]), self._build_mosaic(), "rgb8")
            )

    def _build_mosaic(self) -> np.ndarray:
        column_count = math.ceil(math.sqrt(len(self._publishers)))
        row_count = math.ceil(len(self._publishers) / column_count)
        mosaic = np.zeros((row_count, TILE_HEIGHT, column_count, TILE_WIDTH, 3), np.uint8)
        for index, name in enumerate(self._publishers):
            if (tile := self._tiles.get(name)) is not None:
                mosaic[index // column_count, : len(tile), index % column_count, : tile.shape[1]] = tile
        return mosaic.reshape(row_count * TILE_HEIGHT, column_count * TILE_WIDTH, 3)


def _build_header(frame: "CameraFeatures") -> Fields:
    return build_header_fields(frame.stamp_ns, "")  # the rectified camera has no tf frame


def _render_tile(view: "CameraView") -> np.ndarray:
    scale = min(TILE_WIDTH / view.camera.width, TILE_HEIGHT / view.camera.height)
    size = round(scale * view.camera.width), round(scale * view.camera.height)
    tile = cv2.resize(view.pixels, size)
    change_mask = cv2.resize(view.changed.view(np.uint8), size, interpolation=cv2.INTER_NEAREST).view(bool)
    tile[change_mask] = tile[change_mask] // 2 + HALF_TINT
    for colour, thickness in (((0, 0, 0), 3), ((255, 255, 255), 1)):
        cv2.putText(
            tile, view.camera.name, (6, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, thickness, cv2.LINE_AA
        )
    return tile


def _build_image_message(header: Fields, pixels: np.ndarray, encoding: str) -> Image:
    size = {"height": pixels.shape[0], "width": pixels.shape[1], "step": pixels[0].size}
    return build_ros_message(Image, {"header": header, "encoding": encoding, "data": pixels, **size})
