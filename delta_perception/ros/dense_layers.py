"""Delta encoding of dense layers, as key frames and changed pixels. Needs no ROS.

A message lists the pixels that changed in any of the last HISTORY_FRAME_COUNT frames, so it applies on top of
whichever of those the receiver has. A lost message then loses only its own frame, even if it was a key frame.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from delta_perception.features import CameraFeatures, DenseLayer, Frustum
from delta_perception.interfaces import Fields, build_time_fields, to_nanoseconds
from delta_perception.ros.layer_values import MAX_VALUES, decode_rows, encode_dense_rows

HISTORY_FRAME_COUNT = 4
KEY_FRAME_PERIOD_NS = 500_000_000


class _SentFrame(NamedTuple):
    sequence: int
    stamp_ns: int
    changed_since: np.ndarray  # bool [pixel]


class DenseLayerEncoder:
    """Encodes one layer of one camera."""

    def __init__(self) -> None:
        self._history: deque[_SentFrame] = deque(maxlen=HISTORY_FRAME_COUNT)
        self._geometry: object = None
        self._key_stamp_ns = 0

    def encode_layer(self, features: CameraFeatures, layer: DenseLayer) -> Fields:
        """Return the fields of a Layer message that hold `layer`'s values and identify its key frame."""
        pixel_count, geometry = layer.frustum.rows * layer.frustum.columns, (features.camera, layer.frustum)
        previous = self._history[-1] if self._history else None
        is_consecutive = (
            previous and previous.sequence + 1 == features.sequence and previous.stamp_ns < features.stamp_ns
        )
        if layer.changed is not None and is_consecutive and geometry == self._geometry:
            changed = layer.changed.cpu().numpy().ravel()
            for sent in self._history:
                np.logical_or(sent.changed_since, changed, out=sent.changed_since)
        else:
            self._history.clear()
        depth, context = layer.depth.cpu().numpy(), layer.context.cpu().numpy().reshape(pixel_count, -1)
        # A pixel with zero context contributes nothing to the pooling, so a key frame omits it.
        base, pixel_mask = (
            self._history[0] if self._history else None,
            context.view(f"u{context.itemsize}").any(1),
        )
        if (
            base
            and features.stamp_ns - self._key_stamp_ns < KEY_FRAME_PERIOD_NS
            and base.changed_since.sum() < pixel_mask.sum()
        ):
            pixel_mask = base.changed_since
        else:
            base, self._key_stamp_ns = None, features.stamp_ns
        current = _SentFrame(features.sequence, features.stamp_ns, np.zeros(pixel_count, bool))
        self._history.append(current)
        self._geometry, base, pixels = geometry, base or current, np.flatnonzero(pixel_mask)
        return {
            "key_sequence": base.sequence,
            "key_stamp": build_time_fields(base.stamp_ns),
            "pixels": pixels,
            "depth": encode_dense_rows(depth.reshape(-1, pixel_count).T[pixels]),
            "context": encode_dense_rows(context[pixels]),
        }


class DenseLayerDecoder:
    """Decodes one layer of one camera."""

    def __init__(self) -> None:
        self._latest_layer: DenseLayer | None = None
        self._sequence = self._stamp_ns = 0

    def decode_layer(self, message: Any, layer: Any, frustum: Frustum) -> DenseLayer | None:
        """Return the decoded `layer`, or None if its base frame is missing.

        Raise ValueError if `layer` is malformed.
        """
        sequence, stamp_ns = message.sequence, to_nanoseconds(message.header.stamp)
        pixels, shape = np.array(layer.pixels, np.int64), (frustum.rows, frustum.columns)
        pixel_count, previous = frustum.rows * frustum.columns, self._latest_layer
        if pixel_count * (layer.depth.width + layer.context.width + 1) > MAX_VALUES:
            raise ValueError(f"a layer of {pixel_count} pixels is over the limit of {MAX_VALUES} values")
        if not pixel_count or ((pixels < 0) | (pixels >= pixel_count)).any():
            raise ValueError(f"a layer lists a pixel index outside its frustum of {pixel_count} pixels")
        depth_rows, context_rows = (
            decode_rows(values, len(pixels)) for values in (layer.depth, layer.context)
        )
        changed = None
        if layer.key_sequence == sequence:
            depth = np.zeros((layer.depth.width, *shape), depth_rows.dtype)
            context = np.zeros((*shape, layer.context.width), context_rows.dtype)
        elif (
            previous
            and previous.frustum == frustum
            and layer.key_sequence <= self._sequence < sequence
            and to_nanoseconds(layer.key_stamp) <= self._stamp_ns < stamp_ns  # `sequence` resets on a restart
        ):
            depth, context = previous.depth.numpy().copy(), previous.context.numpy().copy()
            changed = torch.from_numpy(np.bincount(pixels, minlength=pixel_count).reshape(shape) > 0)
        else:
            return None
        depth.reshape(-1, pixel_count)[:, pixels] = depth_rows.T
        context.reshape(pixel_count, -1)[pixels] = context_rows
        self._latest_layer = DenseLayer(
            layer.name, frustum, torch.from_numpy(depth), torch.from_numpy(context), changed
        )
        self._sequence, self._stamp_ns = sequence, stamp_ns
        return self._latest_layer
