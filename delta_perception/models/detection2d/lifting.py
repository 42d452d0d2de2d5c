"""Lifts 2D boxes to depth distributions and context.

This is the CPU implementation. `lifting.cu` is the GPU implementation: change both together. Angles are
measured down from the horizon; `forward` and `left` are along the ground from below the camera.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from delta_perception.cameras.camera import RectifiedCamera
from delta_perception.features import SparseLayer
from delta_perception.models.detection2d.ground_classes import SIZE_PRIORS
from delta_perception.models.detection2d.object_layers import (
    RANGE_BIN_M,
    build_object_layers,
    build_polar_grid,
)

MIN_PROBABILITY = 0.3
DUPLICATE_IOU = 0.7
CROSS_CLASS_DUPLICATE_IOU = 0.85  # across classes: a van is often detected as both car and truck
EGO_BODY_MIN_WIDTH, EGO_BODY_MIN_TOP = 0.5, 0.88  # fractions of the image size

# The ranges at which each box's likelihood is evaluated.
MIN_RANGE_M, MAX_RANGE_M, RANGE_SAMPLE_COUNT = 0.3, 300.0, 320

EDGE_SIGMA_RATIO = 0.025  # of the box's height
GROUND_SIGMA_RAD = 0.004  # calibration error and uneven ground
BORDER_PIXELS = 4.0
OCCLUSION_PRIOR_OVERLAPPED, OCCLUSION_PRIOR_DEFAULT = 0.04, 0.002  # relative to a visible contact, at 1
HEIGHT_OUTLIER_WEIGHT, HEIGHT_OUTLIER_SIGMA = 0.05, 0.3  # a child, or a seated person
LOG_WIDTH_SIGMA, WIDTH_OUTLIER_WEIGHT = 0.3, 0.05
TOP_INSET_M = 0.3  # an object's top ends this far inside its outline
OUTLIER_LIKELIHOOD = 0.1
CONTACT_INSET_M = 0.15  # legs and wheels stand this far inside an object's outline
MIN_LIKELIHOOD = 1e-4  # below it, no range explains the box: a poster, a reflection
FOOTPRINT_SIGMA_RATIO = 0.2
OVERHEAD_ANGLE_RAD = math.radians(55)


class _BoxGeometry(NamedTuple):
    """The geometry of boxes relative to their cameras. Each field is `[camera, query, 1]`."""

    top: Tensor
    bottom: Tensor
    centre_x: Tensor  # the centre's offset to the right, in focal lengths
    width: Tensor  # in focal lengths
    height: Tensor
    truncated_top: Tensor
    truncated_bottom: Tensor
    truncated_side: Tensor
    occluded: Tensor  # a nearer object covers the ground contact


class BoxLifter:
    """Projects boxes to the ground, for cameras of one image size.

    `valid_mask` is bool `[camera, row, column]`, and `max_range` is in metres.
    """

    def __init__(
        self,
        cameras: Sequence[RectifiedCamera],
        valid_mask: Tensor,
        labels: Sequence[str],
        classes: Sequence[str],
        max_range: float,
    ) -> None:
        device = valid_mask.device
        self.polar_grids = [build_polar_grid(camera, max_range) for camera in cameras]
        self._rows, self._columns = valid_mask.shape[1:]
        self._valid_mask = F.pad(valid_mask, (1, 1, 1, 1)).flatten(1)[..., None]
        views = [
            [
                camera.fx,
                camera.fy,
                camera.cx,
                camera.cy,
                camera.pitch_rad,
                camera.mount_height_m,
                polar_grid.bins * RANGE_BIN_M,
            ]
            for camera, polar_grid in zip(cameras, self.polar_grids, strict=True)
        ]
        self._views = torch.tensor(views, dtype=torch.float32, device=device)[:, None, None]
        self._fx, self._fy, self._cx, self._cy, self._pitch, self._mount_height, self._max_range = (
            self._views.unbind(-1)
        )
        self._class_labels = torch.tensor([labels.index(name) for name in classes], device=device)
        self._size_priors = torch.tensor([SIZE_PRIORS[name] for name in classes], device=device)
        self._range_samples = torch.logspace(
            math.log10(MIN_RANGE_M), math.log10(MAX_RANGE_M), RANGE_SAMPLE_COUNT, device=device
        )

    def build_layers(self, projected_boxes: Tensor) -> list[SparseLayer]:
        """Build a small host-side layer for each camera from the result of `project_boxes`."""
        projected = projected_boxes.cpu().numpy()
        cameras, queries = np.nonzero(projected[..., 0] > 0)
        rows = projected[cameras, queries]
        is_finite = np.isfinite(rows).all(1)
        cameras, rows = cameras[is_finite], rows[is_finite]
        scores = rows[:, :1] * (rows[:, 1:2] == np.arange(len(self._class_labels)))
        return build_object_layers(self.polar_grids, cameras, np.concatenate([scores, rows[:, 2:]], 1))

    def project_boxes(self, probabilities: Tensor, boxes: Tensor) -> Tensor:
        """Project the output of `DetrTransformer` to the ground.

        Return `[camera, query, channel]`: the score, 0 for a discarded box; the class; `OBJECT_CHANNELS`.
        """
        score, class_id = probabilities.index_select(2, self._class_labels).max(-1, keepdim=True)
        centre_x, centre_y, width, height = boxes.split(1, -1)
        left, right = ((centre_x + side * width) * self._columns - 0.5 for side in (-0.5, 0.5))
        top, bottom = ((centre_y + side * height) * self._rows - 0.5 for side in (-0.5, 0.5))
        keep = score >= MIN_PROBABILITY
        # A wide, thin box along the bottom edge of the image is the ego vehicle.
        keep &= (width < EGO_BODY_MIN_WIDTH) | (top < EGO_BODY_MIN_TOP * self._rows)
        keep &= ~_is_duplicate(left, top, right, bottom, score, class_id)
        geometry = self._compute_box_geometry(left, top, right, bottom, keep)
        objects, max_likelihood = self._estimate_objects(geometry, self._size_priors[class_id[..., 0]])
        # A size outlier needs a higher detector score: a cone weakly detected as a child is suppressed, and a
        # real child is kept.
        score = score ** (2 - max_likelihood / (max_likelihood + OUTLIER_LIKELIHOOD))
        keep &= (max_likelihood > MIN_LIKELIHOOD) & (objects[..., 1:2] < self._max_range)
        return torch.cat([torch.where(keep, score, 0), class_id, objects], -1)

    def _compute_box_geometry(
        self, left: Tensor, top: Tensor, right: Tensor, bottom: Tensor, keep: Tensor
    ) -> _BoxGeometry:
        def is_outside(x: Tensor, y: Tensor) -> Tensor:
            column = x.nan_to_num().round().clamp(-1, self._columns).long() + 1
            row = y.nan_to_num().round().clamp(-1, self._rows).long() + 1
            return ~self._valid_mask.gather(1, row * (self._columns + 2) + column)

        x, y = (left + right) / 2, (top + bottom) / 2
        occludes = keep.mT & (left.mT < x) & (x < right.mT) & (top.mT < bottom) & (bottom < bottom.mT)
        return _BoxGeometry(
            top=self._pitch + ((top - self._cy) / self._fy).atan(),
            bottom=self._pitch + ((bottom - self._cy) / self._fy).atan(),
            centre_x=(x - self._cx) / self._fx,
            width=(right - left) / self._fx,
            height=(bottom - top) / self._fy,
            truncated_top=is_outside(x, top - BORDER_PIXELS),
            truncated_bottom=is_outside(x, bottom + BORDER_PIXELS),
            truncated_side=is_outside(left - BORDER_PIXELS, y) | is_outside(right + BORDER_PIXELS, y),
            occluded=occludes.any(-1, keepdim=True),
        )

    def _estimate_objects(self, geometry: _BoxGeometry, size_priors: Tensor) -> tuple[Tensor, Tensor]:
        """Return `OBJECT_CHANNELS` for each box, and its maximum likelihood over range, from 0 to about 1."""
        length, width, height, relative_height_sigma = size_priors.split(1, -1)
        # A long object's aspect ratio gives the magnitude of its rotation from end-on, but not the sign.
        side_fraction = ((geometry.width / geometry.height * height - width) / (length - width + 1e-3)).clamp(
            0, 1
        )
        extent = length + side_fraction * (width - length)

        likelihood = self._compute_likelihood(geometry, size_priors, extent)
        max_likelihood = likelihood.amax(-1, keepdim=True)
        weights = likelihood / likelihood.sum(-1, keepdim=True)
        near_range = (weights * self._range_samples).sum(-1, keepdim=True)
        variance = (weights * (self._range_samples - near_range).square()).sum(-1, keepdim=True)
        forward = near_range + _compute_centre_offset(extent)
        observed_height = self._mount_height - forward * geometry.top.tan()
        observed_height = observed_height.clamp(
            height * (1 - 6 * relative_height_sigma).clamp(min=0.4), height * (1 + 3 * relative_height_sigma)
        )
        observed_height = torch.where(geometry.truncated_top, height, observed_height)

        # In an overhead view the box's bottom edge is not the ground contact; its centre is the object's.
        centre_angle = (geometry.top + geometry.bottom) / 2
        is_overhead = centre_angle > OVERHEAD_ANGLE_RAD
        height_difference = torch.maximum(self._mount_height - height / 2, self._mount_height / 4)
        forward = torch.where(is_overhead, height_difference / centre_angle.tan(), forward)
        variance = torch.where(
            is_overhead, (forward * relative_height_sigma).square() + (height / 10).square(), variance
        )
        observed_height = torch.where(is_overhead, height, observed_height)

        left = -geometry.centre_x * self._compute_axis_depth(forward, height)
        distance = torch.hypot(forward, left)
        bearing = torch.atan2(left, forward)
        range_scale = torch.where(is_overhead, 1.0, distance / forward)
        footprint_variance = (FOOTPRINT_SIGMA_RATIO * length).square()
        range_sigma = (variance * range_scale.square() + footprint_variance).sqrt()
        lateral_sigma = (
            footprint_variance * (1 + 3 * geometry.truncated_side) + (distance * GROUND_SIGMA_RAD).square()
        ).sqrt()
        yaw = bearing + (side_fraction > 0.5) * (math.pi / 2)
        channels = [bearing, distance, range_sigma, lateral_sigma, length, width, observed_height, yaw]
        return torch.cat(channels, -1), torch.where(is_overhead, 1.0, max_likelihood)

    def _compute_likelihood(self, geometry: _BoxGeometry, size_priors: Tensor, extent: Tensor) -> Tensor:
        """Return each box's likelihood `[camera, query, sample]`, given the range of its near side."""
        length, width, height, relative_height_sigma = size_priors.split(1, -1)
        near_range, angular_height = self._range_samples, geometry.bottom - geometry.top
        forward = near_range + _compute_centre_offset(extent)
        top_distance = torch.where(geometry.top > 0, forward + (extent / 2 - TOP_INSET_M).relu(), near_range)
        top_offset = top_distance * geometry.top.tan()
        edge_variance = (EDGE_SIGMA_RATIO * angular_height).square()

        def compute_height_likelihood(observed_height: Tensor, angle_variance: Tensor) -> Tensor:
            height_residual = observed_height / height - 1
            height_residual = torch.where(geometry.truncated_top, height_residual.relu(), height_residual)
            prior_variance = (
                relative_height_sigma.square() + angle_variance * (top_distance / height).square()
            )
            outlier_variance = (prior_variance + HEIGHT_OUTLIER_SIGMA**2) * torch.where(
                height_residual < 0, 1.0, 0.5
            )
            return _evaluate_gaussian(height_residual, prior_variance) + HEIGHT_OUTLIER_WEIGHT * (
                prior_variance / outlier_variance
            ).sqrt() * _evaluate_gaussian(height_residual, outlier_variance)

        contact_angle = torch.atan2(self._mount_height, near_range)
        # The sample spacing adds to the variance; otherwise a narrow peak could fall between two samples.
        spacing = (
            contact_angle.sin()
            * contact_angle.cos()
            * (math.log(MAX_RANGE_M / MIN_RANGE_M) / RANGE_SAMPLE_COUNT / 2)
        )
        contact_residual = (contact_angle - geometry.bottom) * (
            edge_variance + GROUND_SIGMA_RAD**2 + spacing.square()
        ).rsqrt()
        # Visible contact: the box ends at it, and its full height measures the object at any ground level.
        visible_likelihood = _evaluate_gaussian(contact_residual, 1.0) * compute_height_likelihood(
            near_range * geometry.bottom.tan() - top_offset, 2 * edge_variance
        )
        # Occluded contact: it is somewhere below the box, and only the top edge measures the object.
        occluded_likelihood = (2 * contact_residual).sigmoid() * compute_height_likelihood(
            self._mount_height - top_offset, edge_variance + GROUND_SIGMA_RAD**2
        )
        occlusion_prior = torch.where(geometry.occluded, OCCLUSION_PRIOR_OVERLAPPED, OCCLUSION_PRIOR_DEFAULT)
        occlusion_prior = occlusion_prior * (-(contact_angle - geometry.bottom).relu() / angular_height).exp()
        edge_likelihood = torch.where(
            geometry.truncated_bottom,
            occluded_likelihood,
            visible_likelihood + occlusion_prior * occluded_likelihood,
        )

        observed_width = geometry.width * self._compute_axis_depth(forward, height).clamp(min=0.05)
        log_width_ratio = (observed_width / (length * width).sqrt()).log()
        log_width_ratio = torch.where(geometry.truncated_side, log_width_ratio.relu(), log_width_ratio)
        width_likelihood = (
            _evaluate_gaussian(log_width_ratio, (LOG_WIDTH_SIGMA + (length / width).log() / 2).square())
            + WIDTH_OUTLIER_WEIGHT
        )
        return edge_likelihood * width_likelihood

    def _compute_axis_depth(self, forward: Tensor, height: Tensor) -> Tensor:
        """Return the depth of an object's centre along the optical axis."""
        return forward * self._pitch.cos() + (self._mount_height - height / 2) * self._pitch.sin()


def _evaluate_gaussian(error: Tensor, variance: Tensor | float) -> Tensor:
    return (error.square() / (-2 * variance)).exp()


def _compute_centre_offset(extent: Tensor) -> Tensor:
    """Return the distance from an object's nearest ground contact to its centre."""
    return (extent / 2 - CONTACT_INSET_M).clamp(min=0.05)


def _is_duplicate(
    left: Tensor, top: Tensor, right: Tensor, bottom: Tensor, score: Tensor, class_id: Tensor
) -> Tensor:
    overlap_width = (torch.minimum(right, right.mT) - torch.maximum(left, left.mT)).relu()
    overlap_height = (torch.minimum(bottom, bottom.mT) - torch.maximum(top, top.mT)).relu()
    area, intersection = (right - left) * (bottom - top), overlap_width * overlap_height
    overlaps = intersection > DUPLICATE_IOU * (area + area.mT - intersection)
    is_same_box = intersection > CROSS_CLASS_DUPLICATE_IOU * (area + area.mT - intersection)
    return ((overlaps & (class_id == class_id.mT) | is_same_box) & (score < score.mT)).any(-1, keepdim=True)
