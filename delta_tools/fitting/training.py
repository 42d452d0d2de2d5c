"""Trains a model in two phases: the image network on crops, then all layers after its backbone on grids."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bev_fusion.decoders.distilled.network import DistilledBevNetwork
from bev_fusion.decoders.distilled.postprocessing import DistilledPostprocessor
from bev_fusion.decoders.distilled.projection import ContactProjection
from bev_fusion.pooling import pool
from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.models.distilled.lifting import compute_valid_mask, lift_logits
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.lift_splat.image_network import ImageNetwork
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY
from delta_tools.fitting.calibration import MIN_CALIBRATION_SCORE, PlattScaler
from delta_tools.fitting.crops import CropBatch, CropSampler, compute_image_loss
from delta_tools.fitting.samples import TrainingSamples, filter_detections_to_grid
from delta_tools.fitting.windows import BevWindowSampler
from delta_tools.progress import create_progress_bar


class BatchSizes(NamedTuple):
    """The batch sizes of one training step."""

    crops: int
    pixels: int  # over all full images; a step has at least one frame set
    windows: int


BATCH_SIZES = {"cuda": BatchSizes(48, 2_500_000, 48), "cpu": BatchSizes(8, 100_000, 8)}
MAX_BATCH_FRAME_SETS = 4  # per step
CROP_STEP_FRACTION = 0.55  # of the steps
# The backbone's rate assumes the magnitude of timm's weights, about 0.25.
BACKBONE_LEARNING_RATE, NECK_LEARNING_RATE, NECK_FINE_TUNE_LEARNING_RATE, BEV_LEARNING_RATE = (
    4e-3,
    2e-3,
    2e-4,
    5e-3,
)
WARM_UP_FRACTION = 0.08
MAX_GRADIENT_NORM = 10.0
PRIOR_LOGIT, GROUND_PLANE_LOGIT = -5.0, 2.0
CAMERA_DROPOUT = 0.1
CALIBRATION_FRAME_SETS = {"cuda": 160, "cpu": 40}


def train_model(
    samples: TrainingSamples, config: ModelConfig, backbone_weights: Mapping[str, Tensor], steps: int
) -> dict[str, Tensor]:
    """Train for `steps` steps, and return the weights with the keys and dtypes of a model file."""
    with _configure_training_state(samples.device):
        student = _StudentModel(samples, config, backbone_weights)
        image_network, crop_steps = student.image_network, round(steps * CROP_STEP_FRACTION)
        neck_parameters = [
            parameter for name, parameter in image_network.named_parameters() if not name.startswith("trunk.")
        ]
        with create_progress_bar(steps, "training steps") as progress:
            parameters_by_rate = {
                BACKBONE_LEARNING_RATE: image_network.trunk.parameters(),
                NECK_LEARNING_RATE: neck_parameters,
            }
            _optimize_parameters(student.compute_crop_loss, parameters_by_rate, crop_steps, progress.update)
            image_network.trunk.eval().requires_grad_(False)
            parameters_by_rate = {
                NECK_FINE_TUNE_LEARNING_RATE: neck_parameters,
                BEV_LEARNING_RATE: student.bev_network.parameters(),
            }
            _optimize_parameters(
                student.compute_grid_loss, parameters_by_rate, steps - crop_steps, progress.update
            )
        student.calibrate_scores()
    networks = {ENCODER_KEY: student.image_network, DECODER_KEY: student.bev_network}
    weights = {
        f"{prefix}.{key}": (tensor.half() if tensor.dim() == 4 else tensor).cpu().contiguous()
        for prefix, network in networks.items()
        for key, tensor in network.state_dict().items()
    }
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError(
            "Training diverged: the weights are not finite. Check that --trunk is a pretrained ResNet-18, "
            "and fit again."
        )
    return weights


@contextmanager
def _configure_training_state(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(0)
        torch.set_flush_denormal(True)  # denormals in the tails of peaked distributions slow down a CPU
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


def _optimize_parameters(
    compute_loss: Callable[[], Tensor],
    parameters_by_rate: Mapping[float, Iterable[nn.Parameter]],
    steps: int,
    on_step: Callable[[], object],
) -> None:
    groups = [{"params": list(parameters), "lr": rate} for rate, parameters in parameters_by_rate.items()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.02)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in range(steps):
        progress_fraction = (step + 0.5) / steps
        for group, rate in zip(optimizer.param_groups, parameters_by_rate, strict=True):
            group["lr"] = rate * min(
                progress_fraction / WARM_UP_FRACTION, math.cos(progress_fraction * math.pi / 2) ** 2
            )
        optimizer.zero_grad()
        compute_loss().backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        on_step()


class _StudentModel:
    def __init__(
        self, samples: TrainingSamples, config: ModelConfig, backbone_weights: Mapping[str, Tensor]
    ) -> None:
        self._samples, self._config, self._device = samples, config, samples.device
        self.image_network, self.bev_network = ImageNetwork(config), DistilledBevNetwork(config)
        self.image_network.trunk.load_state_dict(backbone_weights)
        with torch.no_grad():
            for output_layer, prior_channels in (
                (self.image_network.lift, slice(config.depth_bins, None)),
                (self.bev_network.head, slice(len(config.classes) + 1)),
            ):
                assert output_layer.bias is not None
                output_layer.weight.mul_(0.1)
                output_layer.bias.zero_()[prior_channels] = PRIOR_LOGIT
            self.image_network.lift.bias[0] = GROUND_PLANE_LOGIT  # type: ignore[index]
        for network in (self.image_network, self.bev_network):
            network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self._batch_sizes = BATCH_SIZES[self._device.type]
        pixel_count = samples.images[0, ..., 0].numel()
        self._frame_set_count = min(max(self._batch_sizes.pixels // pixel_count, 1), MAX_BATCH_FRAME_SETS)
        self._crop_sampler, self._window_sampler = (
            CropSampler(samples, config),
            BevWindowSampler(samples, config),
        )
        self._projection = ContactProjection(config, samples.cameras, self._device, self._frame_set_count)
        self._valid_mask = compute_valid_mask(
            torch.stack([rectifier.valid_mask for rectifier in samples.rectifiers]), config.build_frustum()
        )

    def compute_crop_loss(self) -> Tensor:
        crops = self._crop_sampler.sample_crops(self._batch_sizes.crops)
        return compute_image_loss(self._compute_logits(crops), crops, self._config)

    def compute_grid_loss(self) -> Tensor:
        frame_set_indices = torch.randint(len(self._samples), (self._frame_set_count,), device=self._device)
        random_values = torch.rand(self._frame_set_count, len(self._samples.cameras), device=self._device)
        is_active = (random_values > CAMERA_DROPOUT) | (random_values == random_values.amax(1, keepdim=True))
        pooled, visible, loss = self._pool_features(frame_set_indices, is_active)
        window_count = self._batch_sizes.windows // self._frame_set_count
        return loss + self._window_sampler.compute_loss(
            self._run_bev_network, frame_set_indices, pooled, visible, window_count
        )

    @torch.no_grad()
    def calibrate_scores(self) -> None:
        """Rescale the class logits so that a score is the probability of a matching teacher detection."""
        config, samples = self._config, self._samples
        self.bev_network.eval()
        if not config.classes:
            return
        postprocessor = DistilledPostprocessor(
            config, self._projection.visibility, FusionSettings(min_score=MIN_CALIBRATION_SCORE)
        )
        is_active = torch.ones(
            self._frame_set_count, len(samples.cameras), dtype=torch.bool, device=self._device
        )
        scaler = PlattScaler(config.classes)
        batch_count = CALIBRATION_FRAME_SETS[self._device.type] // self._frame_set_count
        sample_indices = torch.linspace(0, len(samples) - 1, batch_count * self._frame_set_count).long()
        for frame_set_indices in sample_indices.view(batch_count, -1):
            pooled, visible, _ = self._pool_features(frame_set_indices.to(self._device), is_active)
            for index, output, visible_mask in zip(
                frame_set_indices.tolist(), self.bev_network(pooled.permute(0, 3, 1, 2)), visible, strict=True
            ):
                postprocessor.submit_output(output[None], visible_mask, pooled)
                scaler.add_detections(
                    postprocessor.decode_output(()).objects,
                    filter_detections_to_grid(samples.objects[index], config),
                )
        assert self.bev_network.head.bias is not None
        for channel, (slope, intercept) in enumerate(scaler.fit_coefficients()):
            self.bev_network.head.weight[channel] *= slope
            self.bev_network.head.bias[channel].mul_(slope).add_(intercept)

    def _pool_features(self, frame_set_indices: Tensor, is_active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the BEV network's input, the mask of visible cells, and the image loss.

        The input is `[frame set, row, column, channel]`. `is_active` is bool `[frame set, camera]`.
        """
        crops, is_mirrored = self._crop_sampler.sample_full_images(frame_set_indices)
        logits = self._compute_logits(crops)
        unmirrored_logits = torch.where(is_mirrored[:, None, None, None], logits.flip(2), logits)
        depth, context = lift_logits(unmirrored_logits.unflatten(0, is_active.shape), self._config.depth_bins)
        context = context * (self._valid_mask & is_active[..., None, None])[..., None]
        pooled = pool(self._projection.scatter_map, depth.permute(0, 1, 4, 2, 3).contiguous(), context)[:, 0]
        gain = self._projection.compute_gain(is_active)
        return pooled * gain, gain[..., 0] > 0, compute_image_loss(logits, crops, self._config)

    def _compute_logits(self, crops: CropBatch) -> Tensor:
        """Return the image network's float32 output, `[crop, row, column, channel]`."""
        with self._create_autocast():
            output: Tensor = self.image_network(crops.images)
        return output.float().permute(0, 2, 3, 1)

    def _run_bev_network(self, windows: Tensor) -> Tensor:
        with self._create_autocast():
            output: Tensor = self.bev_network(windows)
        return output

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda")
