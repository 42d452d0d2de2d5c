"""The five index arrays of a scatter map, their validation, and alternative orderings of their points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from delta_perception.errors import InputError

MAX_ELEMENTS = 2**31 - 1
ARRAY_NAMES = ("ranks_depth", "ranks_feat", "ranks_bev", "interval_starts", "interval_lengths")
DEPTH_AXES = ("batch", "camera", "bin", "row", "column")
BEV_AXES = ("batch", "z", "y", "x")


class ScatterPoints:
    """Index arrays with validated dtypes and lengths, as int32. `validate_values` checks their values."""

    def __init__(
        self, arrays: Sequence[Tensor], depth_shape: Sequence[int], bev_shape: Sequence[int]
    ) -> None:
        self.depth_shape = validate_shape(depth_shape, "depth", DEPTH_AXES)
        self.bev_shape = validate_shape(bev_shape, "grid", BEV_AXES)
        batch, cameras, self.bin_count, rows, columns = self.depth_shape
        self.pixel_shape = (batch, cameras, rows, columns)
        self.bin_stride = rows * columns
        self.depth_count = math.prod(self.depth_shape)
        self.pixel_count = math.prod(self.pixel_shape)
        self.cell_count = math.prod(self.bev_shape)

        _validate_array_types(arrays)
        self.arrays = tuple(_to_int32(array) for array in arrays)
        self.ranks_depth, self.ranks_feat, self.ranks_bev = self.arrays[:3]
        self.interval_starts, self.interval_lengths = self.arrays[3:]
        self.device = self.ranks_bev.device
        self.point_count = len(self.ranks_bev)
        self._cache: dict[Callable[..., Any], Any] = {}

    def get_cached[Value](self, factory: Callable[[Any], Value]) -> Value:
        """Return `factory(self)`, computed on first use and cached."""
        if factory not in self._cache:
            self._cache[factory] = factory(self)
        result: Value = self._cache[factory]
        return result

    def validate_values(self, arrays: Sequence[Tensor]) -> None:
        """Raise InputError unless the indices are in range, sorted by cell and match the intervals.

        `arrays` are the constructor's arguments, so that an error quotes the values before int32 conversion.
        """
        limits = (self.depth_count, self.pixel_count, self.cell_count, self.point_count, self.point_count + 1)
        non_empty = [entry for entry in zip(ARRAY_NAMES, arrays, limits, strict=True) if len(entry[1])]
        extremes = [extreme for _, array, _ in non_empty for extreme in torch.aminmax(array)]
        ranges = torch.stack(extremes).view(-1, 2).tolist() if non_empty else []
        for (name, _, limit), (minimum, maximum) in zip(non_empty, ranges, strict=True):
            if minimum < 0 or maximum >= limit:
                raise InputError(
                    f"{name} holds {minimum if minimum < 0 else maximum}, outside 0 to {limit - 1}. "
                    f"Build the map for a depth of shape {self.depth_shape} and a grid of shape "
                    f"{self.bev_shape}."
                )
        if (self.ranks_bev.diff() < 0).any():
            index = int((self.ranks_bev.diff() < 0).nonzero()[0]) + 1
            raise InputError(
                f"ranks_bev is not in ascending order: {int(self.ranks_bev[index])} at index {index} follows "
                f"{int(self.ranks_bev[index - 1])}. Sort the points by cell."
            )
        starts, lengths = compute_intervals(self.ranks_bev)
        if not (torch.equal(starts, self.interval_starts) and torch.equal(lengths, self.interval_lengths)):
            raise InputError(
                "interval_starts and interval_lengths do not match ranks_bev. Give one interval, in order, "
                f"for each of its {len(starts)} runs of equal values."
            )

    def compute_bin_indices(self, ranks_depth: Tensor) -> Tensor:
        return ranks_depth // self.bin_stride % self.bin_count


class PointsByPixel:
    """The points sorted by pixel, and within a pixel by cell."""

    def __init__(self, points: ScatterPoints) -> None:
        self.ranks_feat, order = points.ranks_feat.sort(stable=True)
        self.starts = find_run_starts(self.ranks_feat, points.pixel_count)
        self.ranks_depth = points.ranks_depth[order]
        self.ranks_bev = points.ranks_bev[order]


def is_ray_aligned(points: ScatterPoints) -> bool:
    """Return whether each point reads its depth and features from one pixel, as in a camera's map."""
    return torch.equal(compute_pixel_indices(points.ranks_depth, points.depth_shape), points.ranks_feat)


def compute_pixel_indices(ranks_depth: Tensor, depth_shape: Sequence[int]) -> Tensor:
    _, _, bins, rows, columns = depth_shape
    image_size = rows * columns
    return ranks_depth // (bins * image_size) * image_size + ranks_depth % image_size


def compute_intervals(ranks_bev: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and length of each run of equal values in `ranks_bev`, as int32."""
    lengths = torch.unique_consecutive(ranks_bev, return_counts=True)[1].int()
    return compute_offsets(lengths), lengths


def compute_offsets(lengths: Tensor) -> Tensor:
    """Return the exclusive prefix sum of `lengths`: the start of each run when they are concatenated."""
    return lengths.cumsum(0, dtype=lengths.dtype) - lengths


def find_run_starts(sorted_keys: Tensor, key_count: int) -> Tensor:
    """Return int32 `starts`, [key_count + 1], with key `k` at `sorted_keys[starts[k] : starts[k + 1]]`."""
    keys = torch.arange(key_count + 1, dtype=sorted_keys.dtype, device=sorted_keys.device)
    return torch.searchsorted(sorted_keys, keys, out_int32=True)


def expand_runs(starts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return every position in the runs of `keys`, and for each position the index of its key in `keys`."""
    lengths = (starts[keys + 1] - starts[keys]).long()
    run_indices = torch.repeat_interleave(lengths)
    offsets = starts[keys] - compute_offsets(lengths)
    return torch.arange(len(run_indices), device=keys.device) + offsets[run_indices], run_indices


def validate_shape(shape: Sequence[int], name: str, axes: Sequence[str]) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in shape)
    if len(sizes) != len(axes) or min(sizes) < 1:
        raise InputError(f"The {name} has shape {sizes}. It must be [{', '.join(axes)}], each at least 1.")
    if math.prod(sizes) >= MAX_ELEMENTS:
        raise InputError(
            f"The {name} of shape {sizes} is too large for int32 indices. "
            f"Keep it under {MAX_ELEMENTS:,} elements, for instance with a smaller batch."
        )
    return sizes


def _to_int32(array: Tensor) -> Tensor:
    # Clamped, so that a value out of range cannot wrap around into the valid range.
    return (array if array.dtype == torch.int32 else array.clamp(-1, MAX_ELEMENTS).int()).contiguous()


def _validate_array_types(arrays: Sequence[Tensor]) -> None:
    for name, array in zip(ARRAY_NAMES, arrays, strict=True):
        if not isinstance(array, Tensor) or array.ndim != 1 or array.dtype not in (torch.int32, torch.int64):
            actual = (
                f"{array.dtype} {tuple(array.shape)}" if isinstance(array, Tensor) else type(array).__name__
            )
            raise InputError(f"{name} must be a one-dimensional tensor of int32 or int64, not {actual}.")
        if array.device != arrays[0].device:
            raise InputError(f"{name} is on {array.device} and ranks_depth on {arrays[0].device}. Move it.")
        if array.numel() >= MAX_ELEMENTS:
            raise InputError(f"{name} has {len(array):,} entries, too many for int32. Use a smaller batch.")
    lengths = [array.numel() for array in arrays]
    if len(set(lengths[:3])) > 1:
        raise InputError(f"The three ranks have lengths {lengths[:3]}. Give each one entry per point.")
    if lengths[3] != lengths[4]:
        raise InputError(
            f"{lengths[3]} interval_starts do not match {lengths[4]} interval_lengths. Give equal lengths."
        )
