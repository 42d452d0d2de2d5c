"""Times BEVDet-R50 from uint8 frames on the GPU to boxes on the host, against a dense CUDA graph.

The baseline uses V2 pooling. The weights are generated, as in the parity test.
Run it as `python -m benchmark.bevdet --data DATA`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from benchmark.backbone.baseline import build_fused_network
from benchmark.backbone.timing import ROUNDS, print_header, print_row, time_frames
from benchmark.pooling_baselines import bind_pool_v2
from bev_fusion.decoders.lift_splat.bev_network import BevNetwork
from bev_fusion.decoders.lift_splat.boxes import BOX_CHANNELS, BoxPostprocessor
from bev_fusion.decoders.lift_splat.decoder import LiftSplatDecoder
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Frame, load_rig
from delta_perception.cuda import capture_graph, select_device
from delta_perception.engine.tracing.graph import trace_module
from delta_perception.engine.tuning import THRESHOLD_LEVELS
from delta_perception.models.lift_splat.config import load_network
from delta_perception.models.lift_splat.encoder import LiftSplatModel
from delta_perception.models.lift_splat.image_network import ImageNetwork, split_depth_and_context
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY, ModelFile
from delta_perception.settings import BackboneSettings
from delta_tools.checkpoints.importing import convert_checkpoint
from test.support.lift_splat_models import generate_checkpoint

FRAME_COUNT = 30
BLOB_FRACTION, BLOB_STEP_PIXELS = 0.1, 8
MAX_RELATIVE_ERROR = 0.05
MIN_SCORE = 0.1  # BEVDet's default


class SparseBevDet:
    """The encoder and decoder of an imported BEVDet model, both run by the sparse engine."""

    def __init__(self, file: ModelFile, directory: Path, device: torch.device) -> None:
        model = LiftSplatModel(file, BackboneSettings(), device)
        cameras = load_rig(directory / "calibration.json").calibrated()
        preprocessors = [model.create_preprocessor(camera) for camera in cameras]
        self.encoder = model.create_encoder(len(cameras), *model.config.input_size)
        self.encoder.set_cameras(
            [preprocessor.camera for preprocessor in preprocessors],
            torch.stack([preprocessor.valid_mask for preprocessor in preprocessors]),
        )
        self.decoder = LiftSplatDecoder(file, FusionSettings(min_score=MIN_SCORE), device)
        self.decoder.configure_geometry(
            {
                preprocessor.camera.name: (preprocessor.camera, model.config.build_frustum())
                for preprocessor in preprocessors
            }
        )
        self.static_images = torch.empty_like(self.encoder.frames)
        for camera, preprocess, image in zip(cameras, preprocessors, self.static_images, strict=True):
            preprocess(
                Frame(camera, 0, np.asarray(cv2.imread(str(directory / f"{camera.name}.jpg"))), "bgr8"),
                1,
                image,
            )
        self.engines = [
            engine for runner in (self.encoder, self.decoder.network) if (engine := runner.engine)
        ]
        self(self.static_images)
        for engine in self.engines:
            engine.thresholds = engine.compute_relative_thresholds(1.0)

    def reset(self, threshold: float) -> None:
        for engine in self.engines:
            engine.threshold_scale = threshold
            engine.reset()

    def __call__(self, frames: Tensor) -> Tensor:
        self.encoder.frames.copy_(frames)
        self.decoder.splat_layers(self.encoder())
        output: Tensor = self.decoder.network()
        return output


def build_dense_graph(file: ModelFile, sparse_model: SparseBevDet) -> Callable[[Tensor], Tensor]:
    """Return a function that computes the head output from the frames in one dense CUDA graph."""
    frames, config, scatter_map = (
        sparse_model.static_images.clone(),
        sparse_model.decoder.config,
        sparse_model.decoder.scatter_map,
    )
    image_network = load_network(ImageNetwork, file, ENCODER_KEY, frames.device)
    normalize, image_network.trunk.normalize = image_network.trunk.normalize, torch.nn.Identity()  # type: ignore[assignment]
    scale, offset = (1 / normalize.deviation).half(), (-normalize.mean / normalize.deviation).half()
    lift = build_fused_network(trace_module(image_network, [normalize(frames)]))
    head = build_fused_network(
        trace_module(
            load_network(BevNetwork, file, DECODER_KEY, frames.device), [sparse_model.decoder.network.input]
        )
    )
    depth = frames.new_zeros(scatter_map.depth_shape, dtype=torch.half)
    context = depth.new_zeros(*scatter_map.pixel_shape, config.context_channels)
    pool = bind_pool_v2(scatter_map, depth, context, tuned=True)

    def run_network() -> Tensor:
        lifted: Tensor = lift(torch.addcmul(offset, frames.permute(0, 3, 1, 2), scale))  # type: ignore[assignment]
        for buffer, values in zip(
            (depth, context), split_depth_and_context(lifted, config.depth_bins), strict=True
        ):
            buffer[0] = values
        return head(pool()[0].permute(0, 3, 1, 2))  # type: ignore[return-value]

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        run_network()
        graph, output = capture_graph(run_network, frames.device)

    def replay_graph(new_frames: Tensor, _weights_owner: object = run_network) -> Tensor:
        frames.copy_(new_frames)
        graph.replay()
        return output

    return replay_graph


def make_blob_clip(static_images: Tensor, cameras: slice) -> Tensor:
    """Return a clip in which a rectangle of other content moves across the images of `cameras`."""
    height, width = (round(side * BLOB_FRACTION**0.5) for side in static_images.shape[1:3])
    clip, top = static_images.repeat(FRAME_COUNT, 1, 1, 1, 1), (static_images.shape[1] - height) // 2
    for index, frames in enumerate(clip):
        left = 100 + BLOB_STEP_PIXELS * index
        frames[cameras, top : top + height, left : left + width] = static_images.flip(1)[
            cameras, :height, :width
        ]
    return clip


def make_fully_changing_clip(static_images: Tensor) -> Tensor:
    """Return a clip in which the images scroll and every pixel changes by 128 levels per frame."""
    return torch.stack(
        [
            static_images.roll(BLOB_STEP_PIXELS * index, 2) ^ (128 * (index % 2))
            for index in range(FRAME_COUNT)
        ]
    )


def compute_max_branch_error(expected: Tensor, outputs: Tensor) -> float:
    """Return the maximum error of any head branch, relative to its mean-subtracted `expected` values."""
    sizes = [expected.shape[1] - sum(BOX_CHANNELS.values()), *BOX_CHANNELS.values()]
    errors, signals = (
        (outputs - expected).split(sizes, 1),
        (expected - expected.mean((2, 3), keepdim=True)).split(sizes, 1),
    )
    return max((error.norm() / signal.norm()).item() for error, signal in zip(errors, signals, strict=True))


def benchmark_clip(
    name: str, clip: Tensor, sparse_model: SparseBevDet, dense: Callable[[Tensor], Tensor]
) -> None:
    expected = torch.cat([dense(frames).to(torch.float32, copy=True) for frames in clip])[1:]
    # A small blob changes the output so little that a frozen output could meet MAX_RELATIVE_ERROR.
    frozen_error = compute_max_branch_error(expected, dense(clip[0]).float())
    for threshold in reversed(THRESHOLD_LEVELS):
        sparse_model.reset(threshold)
        outputs, work_shares = [], []
        for frames in clip:
            outputs.append(sparse_model(frames).to(torch.float32, copy=True))
            work_shares.append([engine.last_frame.work_share for engine in sparse_model.engines])
        if (error := compute_max_branch_error(expected, torch.cat(outputs[1:]))) <= min(
            MAX_RELATIVE_ERROR, frozen_error / 2
        ):
            break
    postprocessor = sparse_model.decoder.postprocessor
    assert isinstance(postprocessor, BoxPostprocessor)
    rounds = []
    for _ in range(1 + ROUNDS):
        sparse_model.reset(threshold)
        rounds.append(
            [
                time_frames(lambda frames, run=run: postprocessor.decode_boxes(run(frames)), clip)
                for run in (dense, sparse_model)
            ]
        )  # type: ignore[misc]
    dense_ms, sparse_ms = np.mean(rounds[1:], (0, 2))
    work_cells = (f"{work_share:.0%}" for work_share in np.mean(work_shares[1:], 0))
    print_row(
        name,
        threshold,
        f"{error:.1%}",
        f"{frozen_error:.1%}",
        *work_cells,
        *(f"{value:.2f}" for value in (dense_ms, sparse_ms, dense_ms / sparse_ms)),
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that contains nuscenes/")
    directory, device = parser.parse_args().data / "nuscenes", select_device("cuda")
    file = convert_checkpoint(generate_checkpoint("BEVDet-R50"), "The generated checkpoint")
    sparse_model = SparseBevDet(file, directory, device)
    dense = build_dense_graph(file, sparse_model)
    print_header(
        "change",
        "threshold",
        "error",
        "if frozen",
        "encoder work",
        "decoder work",
        "dense",
        "sparse",
        "speed-up",
    )
    benchmark_clip("every pixel", make_fully_changing_clip(sparse_model.static_images), sparse_model, dense)
    benchmark_clip(
        "a blob in one image", make_blob_clip(sparse_model.static_images, slice(1, 2)), sparse_model, dense
    )
    benchmark_clip(
        "a blob in all six", make_blob_clip(sparse_model.static_images, slice(None)), sparse_model, dense
    )


if __name__ == "__main__":
    main()
