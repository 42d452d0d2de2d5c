"""Class-agnostic non-maximum suppression of rotated boxes, by their IoU in the bird's-eye view."""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from delta_perception.cuda import KernelSource, load_kernel

MAX_BOXES = 512
KERNEL_SOURCES = [
    KernelSource.from_file(Path(__file__).with_suffix(".cu"), name, MAX_BOXES=MAX_BOXES)
    for name in ("find_overlaps", "suppress_boxes")
]


class _SuppressionKernelArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("boxes", "factors", "overlaps")),
        ("count", ctypes.c_int),
        ("max_overlap", ctypes.c_float),
    )


class NonMaxSuppressor:
    """Suppresses boxes whose IoU exceeds `max_overlap`. `factors` scale each class's boxes for that test."""

    def __init__(self, factors: Sequence[float], max_overlap: float, device: torch.device) -> None:
        self._factors = torch.tensor(factors, dtype=torch.float32, device=device)
        self._max_overlap = max_overlap
        self._overlaps = torch.zeros(MAX_BOXES, MAX_BOXES // 32, dtype=torch.int32, device=device)

    def __call__(self, boxes: Tensor) -> None:
        """Zero the score of each box that overlaps a higher-scoring kept box. A CUDA graph can capture it.

        boxes: contiguous float32, by descending score: x, y, z, length, width, height, yaw, score, class.
            A box with a score of zero is ignored.
        """
        if boxes.is_cuda:
            self._suppress_boxes_on_gpu(boxes)
        else:
            self._suppress_boxes_on_cpu(boxes.numpy())

    def _suppress_boxes_on_gpu(self, boxes: Tensor) -> None:
        pointers = (tensor.data_ptr() for tensor in (boxes, self._factors, self._overlaps))
        arguments = _SuppressionKernelArguments(*pointers, len(boxes), self._max_overlap)
        for source, blocks in zip(KERNEL_SOURCES, (len(boxes), 1), strict=True):
            load_kernel(source, boxes.device).launch(blocks, MAX_BOXES, arguments)

    def _suppress_boxes_on_cpu(self, boxes: np.ndarray) -> None:
        candidates = np.flatnonzero(boxes[:, 7] > 0)
        centres, yaws = boxes[candidates, :2].astype(float), boxes[candidates, 6].tolist()
        sizes = (
            boxes[candidates, 3:5].astype(float)
            * self._factors.numpy()[boxes[candidates, 8].astype(int), None]
        )
        radii, areas = np.hypot(*sizes.T) / 2, sizes.prod(1)
        is_kept = np.ones(len(candidates), bool)
        for higher in range(len(candidates)):
            if not is_kept[higher]:
                continue
            offsets = centres - centres[higher]
            is_near = (
                is_kept & (np.hypot(*offsets.T) < radii + radii[higher]) & (candidates > candidates[higher])
            )
            for lower in np.flatnonzero(is_near):
                higher_box, lower_box = (
                    (offsets[index].tolist(), sizes[index].tolist(), math.degrees(yaws[index]))
                    for index in (higher, lower)
                )
                _, corners = cv2.rotatedRectangleIntersection(higher_box, lower_box)
                intersection = 0.0 if corners is None else cv2.contourArea(cv2.convexHull(corners))
                is_kept[lower] = intersection <= self._max_overlap * (
                    areas[higher] + areas[lower] - intersection
                )
        boxes[candidates[~is_kept], 7] = 0
