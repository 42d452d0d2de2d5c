"""Converts between CameraFeatures and the Features message. Needs no ROS."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from delta_perception.cameras import RectifiedCamera
from delta_perception.cameras.camera import to_pose
from delta_perception.cameras.rig import MAX_CAMERAS
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures, CameraHealth, DenseLayer, Frustum, SparseLayer
from delta_perception.geometry.odometry import Odometry
from delta_perception.interfaces import Fields, build_header_fields, build_time_fields, to_nanoseconds
from delta_perception.ros.dense_layers import DenseLayerDecoder, DenseLayerEncoder
from delta_perception.ros.layer_values import decode_rows, encode_dense_rows, encode_non_zero_runs

FEATURES_TOPIC = "features"
FEATURES_TYPE = "delta_perception/msg/Features"
CAMERA_SCALAR_FIELDS = ("name", "width", "height", "fx", "fy", "cx", "cy", "ground_z")
SPARSE_PROJECTION = "fan"

_get_camera_scalars = attrgetter(*CAMERA_SCALAR_FIELDS)
_get_frustum_values, _get_odometry_values = (
    attrgetter(*(field.name for field in fields(cls))) for cls in (Frustum, Odometry)
)
_build_frustum = lru_cache(maxsize=2 * MAX_CAMERAS)(Frustum)


class FeaturesWriter:
    """Encodes features as message fields. The delta encoding is stateful, so pass it every frame."""

    def __init__(self) -> None:
        self._encoders: dict[tuple[str, str], DenseLayerEncoder] = defaultdict(DenseLayerEncoder)

    def encode_features(self, features: CameraFeatures, work_share: float) -> Fields:
        camera = features.camera
        return {
            "header": build_header_fields(features.stamp_ns, camera.ground_frame),
            "sequence": features.sequence,
            "source": features.source,
            "set_stamp": build_time_fields(features.set_stamp_ns),
            "set_size": features.set_size,
            "model_hash": features.model_hash,
            "classes": features.classes,
            "camera": _encode_camera(camera),
            "odometry": vars(features.odometry) if features.odometry else {},
            "health": int(features.health),
            "work_share": work_share,
            "layers": [
                {
                    "name": layer.name,
                    "frustum": vars(layer.frustum),
                    **self._encode_layer_values(features, layer),
                }
                for layer in features.layers
            ],
        }

    def _encode_layer_values(self, features: CameraFeatures, layer: SparseLayer | DenseLayer) -> Fields:
        # The message has no field for the layer's type: the reader derives it from the projection.
        if isinstance(layer, SparseLayer) != (layer.frustum.projection == SPARSE_PROJECTION):
            raise InputError(
                f"The layer {layer.name!r} is a {type(layer).__name__} with the projection "
                f"{layer.frustum.projection!r}. Use a SparseLayer with {SPARSE_PROJECTION!r}, and a "
                "DenseLayer with any other projection."
            )
        if isinstance(layer, DenseLayer):
            return self._encoders[features.camera.name, layer.name].encode_layer(features, layer)
        depth = layer.depth.cpu().numpy()
        return {
            "key_sequence": features.sequence,
            "key_stamp": build_time_fields(features.stamp_ns),
            "pixels": layer.pixels.cpu().numpy(),
            "depth": encode_dense_rows(depth) if depth.dtype == bool else encode_non_zero_runs(depth),
            "context": encode_dense_rows(layer.context.cpu().numpy()),
        }


class FeaturesReader:
    """Decodes rclpy or rosbags Features messages into CPU tensors."""

    def __init__(self) -> None:
        self._decoders: dict[tuple[str, str], DenseLayerDecoder] = defaultdict(DenseLayerDecoder)

    def read(self, message: Any) -> CameraFeatures | None:
        """Return the features in `message`, or None until a key frame of its camera is received."""
        try:
            _validate_layer_order(message.layers)
            layers = [self._decode_layer(message, layer) for layer in message.layers]
            health = CameraHealth(message.health)
        except ValueError as error:
            raise InputError(
                f"The features of camera {message.camera.name} cannot be read: {error}. "
                "Run the same version of delta_perception in the backbone and the fusion."
            ) from error
        model_layer, range_layer = layers if len(layers) > 1 else (*layers, None)
        if model_layer is None:
            return None
        assert not isinstance(range_layer, DenseLayer)
        return CameraFeatures(
            camera=read_camera(message),
            stamp_ns=to_nanoseconds(message.header.stamp),
            sequence=message.sequence,
            model_hash=message.model_hash,
            classes=tuple(message.classes),
            health=health,
            model_layer=model_layer,
            range_layer=range_layer,
            source=message.source,
            set_stamp_ns=to_nanoseconds(message.set_stamp),
            set_size=message.set_size,
            odometry=Odometry(*_get_odometry_values(message.odometry)) if message.odometry.frame else None,
        )

    def _decode_layer(self, message: Any, layer: Any) -> SparseLayer | DenseLayer | None:
        frustum = _build_frustum(*_get_frustum_values(layer.frustum))
        if frustum.projection != SPARSE_PROJECTION:
            if len(self._decoders) > MAX_CAMERAS:
                self._decoders.clear()
            return self._decoders[message.camera.name, layer.name].decode_layer(message, layer, frustum)
        if layer.key_sequence != message.sequence:
            raise ValueError(f"the layer {layer.name} holds only its changes since a key frame")
        pixels = np.array(layer.pixels, np.int32)
        depth, context = (decode_rows(values, len(pixels)) for values in (layer.depth, layer.context))
        depth = depth if depth.dtype == bool else depth.astype(np.float32, copy=False)
        context = context.astype(np.float32, copy=False)
        return SparseLayer(layer.name, frustum, *map(torch.from_numpy, (pixels, depth, context)))


def _validate_layer_order(layers: Sequence[Any]) -> None:
    """Raise ValueError unless the message has the model's layer, optionally followed by the range layer."""
    if not 1 <= len(layers) <= 2 or any(
        layer.frustum.projection != SPARSE_PROJECTION for layer in layers[1:]
    ):
        raise ValueError(
            f"its layers are {[layer.name for layer in layers]}, expected the model's layer and at most one "
            f"range layer with the projection {SPARSE_PROJECTION!r}"
        )


def read_camera(message: Any) -> RectifiedCamera:
    camera = message.camera
    return _build_camera(
        _get_camera_scalars(camera),
        camera.ground_from_camera.astype(float).tobytes(),
        message.header.frame_id,
    )


@lru_cache(maxsize=2 * MAX_CAMERAS)
def _build_camera(scalars: tuple[Any, ...], pose_bytes: bytes, frame_id: str) -> RectifiedCamera:
    """Return a cached camera, so that its derived geometry is reused while the arguments are unchanged."""
    scalar_fields = dict(zip(CAMERA_SCALAR_FIELDS, scalars, strict=True))
    return RectifiedCamera(
        **scalar_fields, ground_from_camera=to_pose(np.frombuffer(pose_bytes)), ground_frame=frame_id
    )


@lru_cache(maxsize=2 * MAX_CAMERAS)
def _encode_camera(camera: RectifiedCamera) -> Fields:
    return dict(zip(CAMERA_SCALAR_FIELDS, _get_camera_scalars(camera), strict=True)) | {
        "ground_from_camera": np.ravel(camera.ground_from_camera)
    }
