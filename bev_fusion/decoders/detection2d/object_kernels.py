"""Runs the default model's decoder as one CUDA graph, because host-side steps would dominate on a GPU."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bev_fusion.decoders.detection2d import association, objects
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.layout import CameraLayout
from bev_fusion.pooling import pool
from bev_fusion.result import UNKNOWN, Detection
from bev_fusion.validation import MAX_CLASSES, MAX_OBJECTS, ObjectFeatures
from delta_perception.cuda import KernelSource, load_kernels, synchronize_stream
from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.features import OBJECT_CHANNELS

THREADS_PER_BLOCK, ASSOCIATION_THREADS = 256, 512
BLOCKS_PER_CAMERA = 16
PEAKS_PER_CAMERA = 256
OBSERVATION_WORDS, CANDIDATE_WORDS, OBJECT_WORDS = 16, 6, 8
KERNEL_SOURCES = [
    KernelSource.from_file(
        Path(__file__).with_name("objects.cu"),
        name,
        MAX_CLASSES=MAX_CLASSES,
        ASSOCIATION_THREADS=ASSOCIATION_THREADS,
    )
    for name in ("scatter_layers", "find_peaks", "associate_observations", "draw_footprints")
]
BUFFER_FIELDS = (
    *("pixels", "depth", "context", "counts", "polar_cameras", "visible_mask", "dense_depth"),
    *("dense_context", "scores", "observations", "candidates", "peak_count", "objects", "host_objects"),
    *("detection_grid", "footprints"),
)
SIZE_FIELDS = (
    "camera_count",
    "slot_count",
    "class_count",
    "bins",
    "polar_rows",
    "polar_columns",
    "rows",
    "columns",
    "max_peaks",
)


class _ObjectKernelArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in BUFFER_FIELDS),
        *((name, ctypes.c_int) for name in SIZE_FIELDS),
        ("parameters", ctypes.c_float * 13),
    )


class CudaObjectHead:
    """The CUDA implementation of ObjectHead, including the pooling and the footprints."""

    def __init__(
        self,
        layout: CameraLayout,
        head: objects.ObjectHead,
        classes: Sequence[str],
        min_score: float,
        device: torch.device,
    ) -> None:
        self.classes, self._layout, self._head, self._device = classes, layout, head, device
        self._kernels = load_kernels(KERNEL_SOURCES, device)
        grid, scatter_map = layout.grid, layout.polar_map.scatter_map
        _, camera_count, bins, polar_rows, polar_columns = scatter_map.depth_shape
        slot_count = min(MAX_OBJECTS, polar_rows * polar_columns)
        max_peaks = objects.MAX_PEAKS + PEAKS_PER_CAMERA * camera_count

        def allocate_zeros(*shape: int, dtype: torch.dtype = torch.float32, pinned: bool = False) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device="cpu" if pinned else device, pin_memory=pinned)

        self._corner = grid.x_min, grid.y_min
        polar_cameras = [
            (*(camera.position[:2] - self._corner), camera.heading_rad, frustum.columns)
            for camera, frustum in zip(layout.cameras, layout.polar_grids, strict=True)
        ]
        self._buffers = {
            "pixels": allocate_zeros(camera_count, slot_count, dtype=torch.int32, pinned=True),
            "depth": allocate_zeros(camera_count, slot_count, bins, pinned=True),
            "context": allocate_zeros(
                camera_count, slot_count, len(classes) + len(OBJECT_CHANNELS), pinned=True
            ),
            "counts": allocate_zeros(camera_count, dtype=torch.int32),
            "polar_cameras": torch.tensor(
                np.array(polar_cameras, "f4,f4,f4,i4").view(np.int32), device=device
            ),
            "visible_mask": torch.tensor(layout.visible_mask, device=device),
            "dense_depth": allocate_zeros(*scatter_map.depth_shape),
            "dense_context": allocate_zeros(1, camera_count, polar_rows, polar_columns, len(classes)),
            "observations": allocate_zeros(camera_count * slot_count, OBSERVATION_WORDS),
            "candidates": allocate_zeros(camera_count * slot_count + max_peaks, CANDIDATE_WORDS),
            "peak_count": allocate_zeros(1, dtype=torch.int32),
            "objects": allocate_zeros(camera_count * slot_count, OBJECT_WORDS),
            "host_objects": allocate_zeros(camera_count * slot_count, OBJECT_WORDS, pinned=True),
            "footprints": allocate_zeros(*grid.shape, dtype=torch.int32),
        }
        self._grids = allocate_zeros(
            len(classes) + 1, *grid.shape, dtype=torch.uint8
        )  # the footprints come last
        self._buffers["detection_grid"] = self._grids
        self._counts = allocate_zeros(camera_count, dtype=torch.int32, pinned=True)
        self._camera_counts, self._cached_counts = allocate_zeros(*grid.shape) + 1, layout.get_coverage(())[1]
        self._host_views = [self._counts.numpy()]
        self._host_views += [
            self._buffers[name].numpy() for name in ("pixels", "depth", "context", "host_objects")
        ]

        self._arguments = _ObjectKernelArguments(
            **{name: buffer.data_ptr() for name, buffer in self._buffers.items()}
        )
        sizes = (
            camera_count,
            slot_count,
            len(classes),
            bins,
            polar_rows,
            polar_columns,
            *grid.shape,
            max_peaks,
        )
        for name, size in zip(SIZE_FIELDS, sizes, strict=True):
            setattr(self._arguments, name, size)
        self._arguments.parameters = (
            *(
                association.MAHALANOBIS_GATE,
                association.SUPPORT_DECAY_SCALE,
                association.CANDIDATE_SPACING_M,
                objects.MIN_PEAK_SCORE,
            ),
            *(
                objects.CONFIDENCE_EXPONENT,
                objects.MISS_WEIGHT,
                objects.OCCLUDED_WEIGHT,
                objects.MAX_MISS_PENALTY,
            ),
            *(head.blur_sigma_m, min_score, grid.cell_size),
            *(coordinate / association.CANDIDATE_SPACING_M % 1 for coordinate in self._corner),
        )
        self._run = GraphedFunction(self._launch_kernels, device)
        synchronize_stream(device)  # no pending work may read the pinned buffers

    def __call__(self, inputs: Mapping[int, ObjectFeatures]) -> HeadOutput:
        """Decode `inputs`, which are keyed by the index into the layout's cameras."""
        counts, pixels, depth, context, host_objects = self._host_views
        counts[:], total = -1, 0
        for camera, camera_input in inputs.items():
            counts[camera] = count = len(camera_input.context)
            pixels[camera, :count], context[camera, :count] = (
                camera_input.layer.pixels.numpy(),
                camera_input.context,
            )
            depth[camera, :count, : camera_input.layer.frustum.bins] = camera_input.layer.depth.numpy()
            total += count
        coverage, camera_counts = self._layout.get_coverage(tuple(inputs))
        if camera_counts is not self._cached_counts:
            self._cached_counts = camera_counts
            self._camera_counts.copy_(camera_counts)
        self._run()
        # The result is in pinned memory, so it is not copied again.
        grids = self._grids.to("cpu", non_blocking=True, copy=True).numpy()
        synchronize_stream(self._device)

        rows = sorted((row for row in host_objects[:total].tolist() if row[-1]), key=lambda row: -row[-1])
        (x_min, y_min), grid = self._corner, self._layout.grid
        detections = [
            Detection(
                self.classes[int(class_id)],
                x_min + x,
                y_min + y,
                grid.z + height / 2,
                length,
                width,
                height,
                yaw,
                score,
            )
            for class_id, x, y, length, width, height, yaw, score in rows
        ]
        return HeadOutput(grid, detections, grids[:-1], coverage, footprints=grids[-1].view(np.int8))

    def _launch_kernels(self) -> None:
        buffers, arguments = self._buffers, self._arguments
        scatter_layers, find_peaks, associate_observations, draw_footprints = self._kernels
        buffers["counts"].copy_(self._counts, non_blocking=True)
        for name in ("dense_depth", "dense_context", "peak_count"):
            buffers[name].zero_()
        buffers["footprints"].fill_(UNKNOWN)
        scatter_layers.launch(BLOCKS_PER_CAMERA * len(self._counts), THREADS_PER_BLOCK, arguments)
        scatter_map = self._layout.polar_map.scatter_map
        pooled = pool(scatter_map, buffers["dense_depth"], buffers["dense_context"], kernel="general")
        scores = self._head.compute_scores(
            pooled[0, 0].permute(2, 0, 1).contiguous(), self._camera_counts
        ).contiguous()
        arguments.scores = scores.data_ptr()
        find_peaks.launch(-(-scores.numel() // THREADS_PER_BLOCK), THREADS_PER_BLOCK, arguments)
        associate_observations.launch(1, ASSOCIATION_THREADS, arguments)
        draw_footprints.launch(BLOCKS_PER_CAMERA * len(self._counts), THREADS_PER_BLOCK, arguments)
        self._grids[-1].view(torch.int8).copy_(buffers["footprints"])
