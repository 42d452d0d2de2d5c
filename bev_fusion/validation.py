"""Validates a camera's features at the boundary: they may come from another computer or another version."""

import math
from dataclasses import astuple, dataclass

import numpy as np
import torch

from delta_perception.errors import InputError
from delta_perception.features import (
    MEASURED_LAYER_NAME,
    OBJECT_CHANNELS,
    OBJECT_LAYER_NAME,
    SURFACE_CHANNELS,
    CameraFeatures,
    DenseLayer,
    Frustum,
    SparseLayer,
)

MAX_FRUSTUM_POINTS = 16_000_000
MAX_OBJECTS, MAX_CLASSES = 1024, 256
MAX_OBJECT_VALUE = 1e4
MIN_OBJECT_VALUE = 1e-3  # of a score, a sigma and a size


@dataclass(frozen=True, eq=False)
class ObjectFeatures:
    """Validated features, and their object layer on the host."""

    features: CameraFeatures
    layer: SparseLayer
    context: np.ndarray


def validate_object_features(features: CameraFeatures) -> ObjectFeatures:
    """Return `features` with their object layer on the host. Raise InputError if that layer is invalid."""
    if (name := features.model_layer.name) != OBJECT_LAYER_NAME:
        raise _create_field_error(features, "model_layer.name", repr(name), repr(OBJECT_LAYER_NAME))
    class_count = len(features.classes)
    layer = _validate_polar_layer(
        features, "model_layer", features.model_layer, class_count + len(OBJECT_CHANNELS)
    )
    context = layer.context.numpy()
    if len(context) > MAX_OBJECTS:
        raise _create_field_error(
            features, "model_layer.pixels", f"{len(context)} objects", f"at most {MAX_OBJECTS}"
        )
    if not 0 < class_count <= MAX_CLASSES:
        raise _create_field_error(features, "classes", f"{class_count} classes", f"1 to {MAX_CLASSES}")
    if len(context) and (fault := _find_context_fault(context, class_count)):
        raise _create_field_error(features, "model_layer.context", *fault)
    return ObjectFeatures(features, layer, context)


def validate_measured_layer(features: CameraFeatures) -> SparseLayer | None:
    """Validate the model-independent fields, `odometry` and `range_layer`. Return the layer on the host."""
    if features.odometry and not math.isfinite(sum(astuple(features.odometry)[1:])):
        raise _create_field_error(features, "odometry", repr(features.odometry), "finite values")
    if features.range_layer is None:
        return None
    if (name := features.range_layer.name) != MEASURED_LAYER_NAME:
        raise _create_field_error(features, "range_layer.name", repr(name), repr(MEASURED_LAYER_NAME))
    layer = _validate_polar_layer(features, "range_layer", features.range_layer, len(SURFACE_CHANNELS))
    # A NaN or a negative weight could cancel an obstacle.
    for field, values in (("depth", layer.depth.numpy()), ("context", layer.context.numpy())):
        minimum, maximum = values.min(initial=0), values.max(initial=0)
        if not 0 <= minimum <= maximum <= 1:
            value = minimum if minimum < 0 else maximum
            raise _create_field_error(features, f"range_layer.{field}", f"value={value:g}", "[0, 1]")
    return layer


def _find_context_fault(context: np.ndarray, class_count: int) -> tuple[str, str] | None:
    """Return the actual and the expected value of an invalid entry of `context[object, channel]`, if any."""

    def describe_entry(values: np.ndarray, index: np.intp, first_channel: int = 0) -> str:
        channel = first_channel + int(index) % values.shape[1]
        name = "score" if channel < class_count else OBJECT_CHANNELS[channel - class_count]
        return f"{name}={values.flat[index]:g}"

    if not abs(context).max() < MAX_OBJECT_VALUE:
        return describe_entry(context, abs(context).argmax()), f"a magnitude below {MAX_OBJECT_VALUE:g}"
    first_sigma = class_count + 2
    sigmas_and_sizes = context[:, first_sigma:-1]
    if not sigmas_and_sizes.min() > MIN_OBJECT_VALUE:
        actual = describe_entry(sigmas_and_sizes, sigmas_and_sizes.argmin(), first_sigma)
        return actual, f"more than {MIN_OBJECT_VALUE:g}"
    scores = context[:, :class_count].max(1)
    minimum, maximum = scores.min(), scores.max()
    if not MIN_OBJECT_VALUE < minimum <= maximum <= 1:
        return f"score={maximum if maximum > 1 else minimum:g}", f"({MIN_OBJECT_VALUE:g}, 1]"
    return None


def _validate_polar_layer(
    features: CameraFeatures, field: str, layer: SparseLayer | DenseLayer, channel_count: int
) -> SparseLayer:
    """Return `layer`, the attribute `field` of `features`, on the host. Raise InputError if it is invalid."""
    frustum = layer.frustum
    if not isinstance(layer, SparseLayer):
        raise _create_field_error(features, field, "a dense layer", "a sparse layer")
    if frustum.projection != "fan":
        raise _create_field_error(features, f"{field}.frustum.projection", repr(frustum.projection), "'fan'")
    _validate_geometry(features, field, frustum)
    count = layer.pixels.numel()
    for name, shape, expected_shape in (
        ("pixels", layer.pixels.shape, (count,)),
        ("depth", layer.depth.shape, (count, frustum.bins)),
        ("context", layer.context.shape, (count, channel_count)),
    ):
        if shape != expected_shape:
            raise _create_field_error(
                features, f"{field}.{name}", f"shape={tuple(shape)}", str(expected_shape)
            )
    if layer.depth.dtype not in (torch.float32, torch.bool):
        raise _create_field_error(features, f"{field}.depth", f"dtype={layer.depth.dtype}", "float32 or bool")
    pixels, pixel_count = layer.pixels.tolist(), frustum.rows * frustum.columns
    if duplicate_count := count - len(set(pixels)):
        raise _create_field_error(features, f"{field}.pixels", f"duplicates={duplicate_count}", "none")
    if pixels and (min(pixels) < 0 or max(pixels) >= pixel_count):
        index = min(pixels) if min(pixels) < 0 else max(pixels)
        raise _create_field_error(features, f"{field}.pixels", f"index={index}", f"[0, {pixel_count})")
    if layer.pixels.is_cpu and layer.depth.is_cpu and layer.context.is_cpu:
        return layer
    return SparseLayer(layer.name, frustum, layer.pixels.cpu(), layer.depth.cpu(), layer.context.cpu())


def _validate_geometry(features: CameraFeatures, field: str, frustum: Frustum) -> None:
    """Raise InputError unless the camera and the `frustum` of the layer `field` have usable values."""
    camera = features.camera

    def create_error(name: str, value: float, expected: str) -> InputError:
        owner = f"{field}.frustum" if hasattr(frustum, name) else "camera"
        return _create_field_error(features, f"{owner}.{name}", f"{value:g}", expected)

    if (point_count := frustum.rows * frustum.columns * frustum.bins) > MAX_FRUSTUM_POINTS:
        raise _create_field_error(
            features,
            f"{field}.frustum",
            f"rows * columns * bins={point_count}",
            f"at most {MAX_FRUSTUM_POINTS}",
        )
    finite_values = {
        "fx": camera.fx,
        "fy": camera.fy,
        "cx": camera.cx,
        "cy": camera.cy,
        "ground_z": camera.ground_z,
        "ground_from_camera": sum(map(sum, camera.ground_from_camera)),
        "column_start": frustum.column_start,
        "column_step": frustum.column_step,
        "depth_start": frustum.depth_start,
        "depth_step": frustum.depth_step,
    }
    if not math.isfinite(sum(finite_values.values())):
        # argmax returns the first NaN, or else the largest magnitude.
        name = list(finite_values)[np.abs(list(finite_values.values())).argmax()]
        raise create_error(name, finite_values[name], "a finite value")
    for name, value in (
        ("fx", camera.fx),
        ("fy", camera.fy),
        ("mount_height_m", camera.mount_height_m),
        ("rows", frustum.rows),
        ("columns", frustum.columns),
        ("bins", frustum.bins),
        ("column_step", frustum.column_step),
    ):
        if value <= 0:
            raise create_error(name, value, "a positive value")


def _create_field_error(features: CameraFeatures, field: str, actual: str, expected: str) -> InputError:
    return InputError(
        f"The features of camera {features.camera.name} have an invalid `{field}`: {actual}, expected "
        f"{expected}. Run the same version of delta_perception in the backbone and the fusion."
    )
