"""Augmented crops of the training images, with the image network's targets and loss."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.result import Detection
from delta_perception.cameras import RectifiedCamera
from delta_perception.models.distilled.contact import FIRST_CLASS_CHANNEL
from delta_perception.models.lift_splat.config import ModelConfig
from delta_tools.fitting.samples import TrainingSamples
from delta_tools.fitting.surfaces import (
    BACKGROUND_LABEL,
    FLOOR_LABEL,
    LABEL_STRIDE,
    OFFSET_STEP_PIXELS,
    UNMEASURED_LABEL,
)

CROP_SIZE = 192
MAX_LOG_ZOOM = 0.3  # natural logarithm of the scale
OBJECT_CROP_FRACTION = 0.65  # the other crops are placed uniformly
MAX_OBJECTS = 64  # per image
AXIS_SIGMA_M, AXIS_SIGMA_PIXELS = 0.1, (4.5, 9.0)  # of the ridge along an object's vertical axis
OCCLUSION_WIDTH_RATIO = 0.3  # an object's occlusion radius around its axis, relative to its width
PATCH_PROBABILITY = 0.6
# Half of the patches are this close to the crop's mean colour, like the hardest obstacles.
LOW_CONTRAST_PATCH_LEVELS = 35
OCCLUSION_PROBABILITY, NOISE_PROBABILITY, BLUR_PROBABILITY = 0.12, 0.7, 0.3
MAX_NOISE_LEVELS, MAX_BLURRED_NOISE_LEVELS, MAX_BLUR_PIXELS = 50, 4, 10


@dataclass(frozen=True)
class CropBatch:
    """Images and their targets. The targets have the resolution of the image network's output."""

    images: Tensor  # float [crop, row, column, 3]
    heatmap: Tensor  # [crop, row, column, context channel from FIRST_CLASS_CHANNEL on]
    object_contact_offset: Tensor  # [crop, row, column], in crop pixels, valid where heatmap > 0
    surface_labels: Tensor | None = None  # [crop, row, column]: a SurfaceLabeller's labels
    surface_contact_offset: Tensor | None = None  # NaN where unknown


class CropSampler:
    """Samples augmented crops and full images from the training samples."""

    def __init__(self, samples: TrainingSamples, config: ModelConfig) -> None:
        self._samples, self._config, self._device = samples, config, samples.device
        objects = [
            [detection for detection in detections if detection.label in config.classes][:MAX_OBJECTS]
            for detections in samples.objects
        ]
        axes = np.zeros((len(samples), len(samples.cameras), max(1, *map(len, objects)), 8), np.float32)
        for sample_axes, detections in zip(axes, objects, strict=True):
            for camera_index, camera in enumerate(samples.cameras if detections else ()):
                sample_axes[camera_index, : len(detections)] = _project_object_axes(
                    detections, camera, config.classes
                )
        self._axes = torch.from_numpy(axes).to(self._device)

        centres = (axes[..., :2] + axes[..., 2:4]) / 2
        is_visible = (axes[..., 4] > 0) & ((centres >= 0) & (centres < config.input_size[::-1])).all(-1)
        class_ids = axes[is_visible][:, 7].astype(int)
        self._observations = torch.tensor(np.argwhere(is_visible)[:, :2], device=self._device)
        self._object_centres = torch.tensor(centres[is_visible], device=self._device)
        self._sampling_weights = torch.tensor(np.bincount(class_ids)[class_ids] ** -0.5, device=self._device)

    def sample_crops(self, count: int) -> CropBatch:
        """Return `count` zoomed, mirrored and colour-jittered crops.

        Most crops are near an object, and rare classes are oversampled.
        """
        samples, (height, width) = self._samples, self._config.input_size
        side = min(CROP_SIZE, height, width)
        size = self._to_tensor([width, height])
        image_indices = torch.stack(
            [
                torch.randint(upper_bound, (count,), device=self._device)
                for upper_bound in (len(samples), len(samples.cameras))
            ],
            1,
        )
        centres = self._sample_uniform(count, 2) * size
        if object_crop_count := round(count * OBJECT_CROP_FRACTION) * bool(len(self._sampling_weights)):
            observation_indices = torch.multinomial(
                self._sampling_weights, object_crop_count, replacement=True
            )
            image_indices[:object_crop_count] = self._observations[observation_indices]
            centres[:object_crop_count] = self._object_centres[observation_indices] + (
                self._sample_uniform(object_crop_count, 2) - 0.5
            ) * (0.6 * side)
        zoom = (
            (2 * self._sample_uniform(count, 1) - 1) * MAX_LOG_ZOOM
            + (self._sample_uniform(count, 2) - 0.5) * MAX_LOG_ZOOM / 2
        ).exp()
        pixel_steps = torch.where(self._sample_uniform(count, 1) < 0.25, 1, zoom).minimum(size / side)
        centres = centres.maximum(pixel_steps * side / 2).minimum(size - pixel_steps * side / 2).round() - 0.5
        crops = self._extract_crops(
            image_indices[:, 0], image_indices[:, 1], centres, pixel_steps, (side, side)
        )
        if crops.surface_labels is None:
            return crops
        return self._degrade_images(self._add_occlusions(self._paste_obstacle_patches(crops)))

    def sample_full_images(self, frame_set_indices: Tensor) -> tuple[CropBatch, Tensor]:
        """Return every camera's full, colour-jittered image, and a bool `[image]` mask of mirrored images."""
        camera_count, (height, width) = len(self._samples.cameras), self._config.input_size
        sample_indices = frame_set_indices[:, None].expand(-1, camera_count).flatten()
        camera_indices = torch.arange(len(sample_indices), device=self._device) % camera_count
        centres = self._to_tensor([(width - 1) / 2, (height - 1) / 2]).expand(len(sample_indices), 2)
        is_mirrored = self._sample_uniform(len(sample_indices)) < 0.5
        crops = self._extract_crops(
            sample_indices, camera_indices, centres, torch.ones_like(centres), (height, width), is_mirrored
        )
        return crops if crops.surface_labels is None else self._degrade_images(crops), is_mirrored

    def _extract_crops(
        self,
        sample_indices: Tensor,
        camera_indices: Tensor,
        centres: Tensor,
        pixel_steps: Tensor,
        size: tuple[int, int],
        is_mirrored: Tensor | None = None,
    ) -> CropBatch:
        """Resample crops of `size`. `centres` and `pixel_steps` are `[crop, 2]`: x and y in image pixels."""
        config, samples = self._config, self._samples
        is_mirrored = self._sample_uniform(len(sample_indices)) < 0.5 if is_mirrored is None else is_mirrored
        x_step, y_step = (
            torch.where(is_mirrored, -pixel_steps[:, 0], pixel_steps[:, 0])[:, None],
            pixel_steps[:, 1:],
        )

        def compute_source_coordinates(stride: int) -> tuple[Tensor, Tensor]:
            rows, columns = (
                (torch.arange(side // stride, device=self._device) + 0.5) * stride - side / 2 for side in size
            )
            return (centres[:, :1] + x_step * columns)[:, None], (centres[:, 1:] + y_step * rows)[..., None]

        def sample_nearest(images: Tensor, x: Tensor, y: Tensor, stride: int) -> Tensor:
            row = ((y + 0.5) / stride).long().clamp_(0, images.shape[2] - 1)
            column = ((x + 0.5) / stride).long().clamp_(0, images.shape[3] - 1)
            return images[sample_indices[:, None, None], camera_indices[:, None, None], row, column]

        crop_images = self._jitter_colours(sample_nearest(samples.images, *compute_source_coordinates(1), 1))
        x, y = compute_source_coordinates(config.stride)
        heatmap, object_offset = _render_ridge_targets(
            self._axes[sample_indices, camera_indices], x, y, config.context_channels - FIRST_CLASS_CHANNEL
        )
        if not config.head_settings["obstacles"]:
            return CropBatch(crop_images, heatmap, object_offset / y_step[..., None])
        surface_labels = sample_nearest(samples.surface_labels, x, y, LABEL_STRIDE)
        surface_offset = torch.where(
            surface_labels >= FLOOR_LABEL, surface_labels * OFFSET_STEP_PIXELS / y_step[..., None], torch.nan
        )
        return CropBatch(
            crop_images, heatmap, object_offset / y_step[..., None], surface_labels, surface_offset
        )

    def _jitter_colours(self, images: Tensor) -> Tensor:
        count, identity = len(images), torch.eye(3, device=self._device)
        permutation = identity[self._sample_uniform(count, 3).argsort(1)]
        hue_matrix = torch.where(self._sample_uniform(count, 1, 1) < 0.25, permutation, identity)
        saturation, contrast = (
            0.5 + self._sample_uniform(count, 1, 1),
            0.7 + 0.55 * self._sample_uniform(count, 1, 1),
        )
        colour_matrix = (
            (hue_matrix * saturation + (1 - saturation) / 3)
            * contrast
            * (0.93 + 0.14 * self._sample_uniform(count, 1, 3))
        )
        brightness_offset = (1 - contrast) * 100 + (self._sample_uniform(count, 1, 1) - 0.5) * 50
        noise = (self._sample_uniform(1, images[0, ..., 0].numel(), 3) - 0.5) * (
            20 * self._sample_uniform(count, 1, 1) ** 2
        )
        colours = torch.baddbmm(noise.add_(brightness_offset), images.flatten(1, 2).float(), colour_matrix)
        return colours.clamp_(0, 255).view(images.shape)

    def _paste_obstacle_patches(self, crops: CropBatch) -> CropBatch:
        """Paste a randomly coloured patch labelled as an obstacle, so that floor is not the default class."""
        assert crops.surface_labels is not None
        assert crops.surface_contact_offset is not None
        count, cell_count, stride = len(crops.heatmap), crops.heatmap.shape[1], self._config.stride
        centres, half_sizes = (
            self._sample_uniform(count, 2, 1) * cell_count,
            1 + self._sample_uniform(count, 2, 1) * cell_count / 5,
        )
        inside = (torch.arange(cell_count, device=self._device) - centres).abs() < half_sizes
        patch_mask = (
            inside[:, 0, :, None]
            & inside[:, 1, None]
            & (self._sample_uniform(count, 1, 1) < PATCH_PROBABILITY)
        )
        pattern = (self._sample_uniform(count, 3, cell_count, cell_count) - 0.5) * self._sample_uniform(
            count, 1, 1, 1
        ) ** 2
        high_contrast = (self._sample_uniform(count, 3, 1, 1) + pattern) * 255
        mean_colour = crops.images.mean((1, 2))[..., None, None]
        low_contrast = (
            mean_colour + (2 * self._sample_uniform(count, 3, 1, 1) - 1) * LOW_CONTRAST_PATCH_LEVELS
        )
        colours = torch.where(self._sample_uniform(count, 1, 1, 1) < 0.5, high_contrast, low_contrast).clamp_(
            0, 255
        )
        layers = F.interpolate(torch.cat([colours, patch_mask[:, None].float()], 1), scale_factor=stride)
        layers = layers.permute(0, 2, 3, 1)
        return CropBatch(
            torch.lerp(crops.images, layers[..., :3], layers[..., 3:]),
            crops.heatmap * ~patch_mask[..., None],
            crops.object_contact_offset,
            crops.surface_labels.masked_fill(patch_mask, FLOOR_LABEL + 1),
            crops.surface_contact_offset.masked_fill(patch_mask, torch.nan),
        )

    def _add_occlusions(self, crops: CropBatch) -> CropBatch:
        """Fill a random half-plane of some crops with one colour, to simulate darkness or a covered lens."""
        assert crops.surface_labels is not None
        assert crops.surface_contact_offset is not None
        count, cell_count = crops.heatmap.shape[:2]
        coordinates, angle = (
            torch.linspace(-1, 1, cell_count, device=self._device),
            self._sample_uniform(count, 1, 1) * math.tau,
        )
        half_plane = (
            coordinates[:, None] * angle.cos() + coordinates * angle.sin()
            > self._sample_uniform(count, 1, 1) * 2.5 - 2
        )
        cell_mask = half_plane & (self._sample_uniform(count, 1, 1) < OCCLUSION_PROBABILITY)
        fill_colour = (
            self._sample_uniform(count, 1, 1, 1) * 255 + self._sample_uniform(count, 1, 1, 3) * 20
        ).clamp_(max=255)
        pixel_mask = F.interpolate(cell_mask[:, None].float(), scale_factor=self._config.stride)[
            :, 0, ..., None
        ]
        return CropBatch(
            torch.lerp(crops.images, fill_colour.expand_as(crops.images), pixel_mask),
            crops.heatmap * ~cell_mask[..., None],
            crops.object_contact_offset,
            crops.surface_labels.masked_fill(cell_mask, BACKGROUND_LABEL),
            crops.surface_contact_offset.masked_fill(cell_mask, torch.nan),
        )

    def _degrade_images(self, crops: CropBatch) -> CropBatch:
        """Add blur and noise to `crops`.

        Blurred crops get weaker noise, because blurred floor with strong noise resembles pure noise.
        """
        is_blurred = self._sample_uniform(len(crops.images)) < BLUR_PROBABILITY
        max_noise_levels = torch.where(is_blurred, MAX_BLURRED_NOISE_LEVELS, MAX_NOISE_LEVELS)
        return self._add_noise(self._blur_images(crops, is_blurred), max_noise_levels.view(-1, 1, 1, 1))

    def _blur_images(self, crops: CropBatch, is_blurred: Tensor) -> CropBatch:
        """Blur the crops selected by `is_blurred`, to simulate motion blur or a smeared lens.

        Without this augmentation, the model classifies blurred obstacles as floor.
        """
        count, radius = len(crops.images), 2 * MAX_BLUR_PIXELS
        sigmas = MAX_BLUR_PIXELS * self._sample_uniform(count, 1, 1) ** 1.5 * is_blurred[:, None, None]
        sigmas = sigmas * (1.5 - self._sample_uniform(count, 2, 1) ** 2).clamp_(max=1) + 0.1  # x and y
        taps = compute_gaussian((torch.arange(-radius, radius + 1, device=self._device) / sigmas).square())
        x_kernel, y_kernel = (taps / taps.sum(-1, keepdim=True)).repeat_interleave(3, 0).unbind(1)
        planes = F.pad(crops.images.permute(0, 3, 1, 2), (radius,) * 4, "replicate").flatten(0, 1)
        for kernel in (x_kernel[:, None, None], y_kernel[:, None, :, None]):
            planes = F.conv2d(planes, kernel, groups=3 * count)
        return replace(crops, images=planes.unflatten(0, (count, 3)).permute(0, 2, 3, 1).contiguous())

    def _add_noise(self, crops: CropBatch, max_levels: Tensor) -> CropBatch:
        """Add low-light sensor noise, also on pasted patches, so that it does not correlate with floor."""
        count, height, width, _ = crops.images.shape
        noise = torch.randn(count, 3, height // 2, width // 2, device=self._device)
        noise = torch.lerp(noise, noise[:, :1].expand_as(noise), self._sample_uniform(count, 1, 1, 1))
        noise *= (
            max_levels
            * self._sample_uniform(count, 1, 1, 1)
            * (self._sample_uniform(count, 1, 1, 1) < NOISE_PROBABILITY)
        )
        noise = F.interpolate(noise, (height, width), mode="bilinear").permute(0, 2, 3, 1)
        return replace(crops, images=(crops.images + noise).clamp_(0, 255))

    def _sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self._device)

    def _to_tensor(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self._device, non_blocking=True)


def _project_object_axes(
    objects: list[Detection], camera: RectifiedCamera, classes: tuple[str, ...]
) -> np.ndarray:
    """Project each object's vertical axis into `camera`, as `[object, 8]`.

    The columns are base x and y, top x and y, sigma and occlusion radius in pixels, then depth in metres and
    class id. The row of an object that cannot be projected is 0.
    """
    bases = np.array([(detection.x, detection.y, camera.ground_z) for detection in objects])
    tops = bases + [(0, 0, detection.height) for detection in objects]
    depths = ((bases + tops) / 2 - camera.position) @ camera.rotation[:, 2]
    pixels_per_m = camera.fx / np.maximum(depths, 0.1)
    sigmas = (AXIS_SIGMA_M * pixels_per_m).clip(*AXIS_SIGMA_PIXELS)
    occlusion_radii = (
        OCCLUSION_WIDTH_RATIO
        * pixels_per_m
        * [min(detection.length, detection.width) for detection in objects]
    )
    class_ids = [classes.index(detection.label) for detection in objects]
    table = np.column_stack(
        [
            camera.project_points(bases),
            camera.project_points(tops),
            sigmas,
            occlusion_radii,
            depths,
            class_ids,
        ]
    )
    return np.where((abs(table) < 1e5).all(1, keepdims=True), table, 0)


def compute_gaussian(squared_z_scores: Tensor) -> Tensor:
    """Return exp(-z^2 / 2) for squared z-scores, truncated to exactly 0 from four sigmas on."""
    return (squared_z_scores.clamp(max=16) / -2).exp_() * (squared_z_scores < 16)


def _render_ridge_targets(axes: Tensor, x: Tensor, y: Tensor, channel_count: int) -> tuple[Tensor, Tensor]:
    """Return the heatmap `[crop, row, column, channel]` and the ground-contact offset at pixels `x`, `y`.

    `axes` is `[crop, object, 8]`. Each pixel is assigned to the unoccluded object with the nearest axis.
    """
    base_x, base_y, top_x, top_y, sigma, occlusion_radius, depth, class_id = axes.permute(2, 1, 0)[
        ..., None, None
    ]
    axis_x, axis_y, x, y = top_x - base_x, top_y - base_y, x - base_x, y - base_y
    length = torch.hypot(axis_x, axis_y).clamp(min=1e-3)
    axis_fraction = ((x * axis_x + y * axis_y) / length.square()).clamp_(0, 1)
    axis_distance = torch.hypot(
        x - axis_fraction * axis_x, y - axis_fraction * axis_y
    )  # [object, crop, row, column]
    occluder_depth = torch.where(axis_distance < occlusion_radius, depth, torch.inf).amin(0)
    object_heatmaps = compute_gaussian((axis_distance / sigma.clamp(min=1)).square()) * (
        (sigma > 0) & (depth <= occluder_depth)
    )
    heatmap, object_index = object_heatmaps.max(0, keepdim=True)
    class_mask = class_id.expand_as(object_heatmaps).gather(0, object_index)[0, ..., None] == torch.arange(
        channel_count, device=x.device
    )
    return heatmap[0, ..., None] * class_mask, (axis_fraction * length).gather(0, object_index)[0]


def compute_image_loss(logits: Tensor, crops: CropBatch, config: ModelConfig) -> Tensor:
    """Return the sum of the class, contact offset and surface losses.

    `logits` is `[crop, row, column, channel]`.
    """
    bin_count = config.depth_bins
    log_probabilities, context = logits[..., :bin_count].log_softmax(-1), logits[..., bin_count:]

    def compute_offset_loss(offsets: Tensor, weights: Tensor) -> Tensor:
        bin_position = (offsets.sqrt() / config.head_settings["root_drop_step"]).clamp(max=bin_count - 1.001)[
            ..., None
        ]
        lower, upper = log_probabilities.gather(
            -1, torch.cat([bin_position, bin_position + 1], -1).long()
        ).unbind(-1)
        return -(torch.lerp(lower, upper, bin_position[..., 0].frac()) * weights).sum() / (weights.sum() + 1)

    def compute_cross_entropy(channels: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(channels, target, reduction="none")

    object_weights = crops.heatmap.sum(-1)
    loss = compute_cross_entropy(context[..., FIRST_CLASS_CHANNEL:], crops.heatmap).sum() / (
        object_weights.sum() + 0.005 * object_weights.numel()
    )
    loss = loss + compute_offset_loss(crops.object_contact_offset, object_weights)
    surface_logits = context[..., :FIRST_CLASS_CHANNEL]
    if crops.surface_labels is None or crops.surface_contact_offset is None:
        return loss + compute_cross_entropy(surface_logits, torch.zeros_like(surface_logits)).mean()
    is_floor, is_obstacle = crops.surface_labels == FLOOR_LABEL, crops.surface_labels > FLOOR_LABEL
    is_measured = (crops.surface_labels != UNMEASURED_LABEL)[..., None]
    surface_losses = compute_cross_entropy(surface_logits, torch.stack([is_floor, is_obstacle], -1).float())
    weights = (is_obstacle + 0.02 * is_floor) * crops.surface_contact_offset.isfinite()
    return (
        loss
        + 4 * (surface_losses * is_measured).sum() / (is_measured.sum() + 1)
        + compute_offset_loss(crops.surface_contact_offset.nan_to_num(), weights)
    )
