"""Times a model that was fitted to `plaza`, and measures its `features` messages.

    python -m benchmark.fit_speed gpu MODEL --data DATA    # MODEL fitted with --input-size 736 1280
    taskset -c 0,1 python -m benchmark.fit_speed cpu MODEL --data DATA

docs/benchmarks.md has the method.
"""

import csv
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmark.backbone.baseline import DenseBaseline, build_fused_network
from benchmark.backbone.timing import print_header, print_row, time_frames
from benchmark.backbone.workloads import STREAM_FRAMES, load_frames
from benchmark.commands import create_argument_parser
from bev_fusion.decoders.distilled.decoder import DistilledDecoder, SequencedLayer
from bev_fusion.decoders.distilled.network import DistilledBevNetwork
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.fused_graph import FusedGraph
from bev_fusion.pipeline import PerceptionPipeline
from bev_fusion.pooling import pool
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Camera, Frame, FrameSet, load_rig
from delta_perception.cameras.camera import to_pose
from delta_perception.cameras.rectification import Rectifier
from delta_perception.cuda import capture_graph, select_device
from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.engine.tracing.graph import trace_module
from delta_perception.interfaces import serialize_message
from delta_perception.models.distilled.encoder import DistilledEncoder, DistilledModel
from delta_perception.models.distilled.lifting import IncrementalLifter, compute_valid_mask
from delta_perception.models.lift_splat.config import ModelConfig, load_network
from delta_perception.models.model_file import DECODER_KEY, ModelFile
from delta_perception.models.registry import load_model
from delta_perception.ros.features_message import FEATURES_TYPE, FeaturesWriter
from delta_perception.settings import BackboneSettings
from delta_tools.metrics.objects import GroundPoint, ObjectMetrics

STREAM_COUNT, FRAME_COUNT, ROUNDS = 7, 60, 3
HELD_OUT_START_FRAME = 530
PERIOD_NS = 100_000_000
MAX_RANGE_M = 46.0
MATCH_DISTANCE_M = 1.0


class PlazaWorkload:
    """Seven segments of the plaza video, as co-located cameras with evenly spaced headings."""

    def __init__(
        self,
        data_directory: Path,
        size: tuple[int, int],
        device: torch.device,
        frame_count: int = FRAME_COUNT,
    ) -> None:
        rig = load_rig(data_directory / "plaza" / "calibration.json")
        [camera], self._area, self._frame_count = rig.calibrated(), rig.area, frame_count
        pose = np.array(camera.ground_from_camera)
        self._rig_position, self.cameras = complex(*pose[:2, 3]), []
        for stream in range(STREAM_COUNT):
            rotation, stream_pose = np.exp(2j * np.pi * stream / STREAM_COUNT), pose.copy()
            stream_pose[:2] = (
                np.array([[rotation.real, -rotation.imag], [rotation.imag, rotation.real]])
                @ pose[:2]
                * (1, 1, 1, 0)
            )
            self.cameras.append(
                replace(camera, name=f"stream{stream}", ground_from_camera=to_pose(stream_pose))
            )
        rectifiers = [Rectifier(stream_camera, *size, device) for stream_camera in self.cameras]
        self.rectified_cameras = [rectifier.camera for rectifier in rectifiers]
        self.valid_masks = torch.stack([rectifier.valid_mask for rectifier in rectifiers])
        self.clip = torch.empty(frame_count, STREAM_COUNT, *size, 3, dtype=torch.uint8, device=device)
        video = load_frames(data_directory / "plaza" / "view001.avi")
        for frame, stream in np.ndindex(frame_count, STREAM_COUNT):
            pixels = video[self._get_frame_number(frame, stream)]
            rectifiers[stream](Frame(self.cameras[stream], 0, pixels, "bgr8"), 1.0, self.clip[frame, stream])
        self._labels = defaultdict(list)
        with (data_directory / "plaza" / "truth.csv").open() as labels_file:
            for row in csv.DictReader(labels_file):
                self._labels[int(row["frame"])].append(complex(float(row["x"]), float(row["y"])))

    def _get_frame_number(self, frame: int, stream: int) -> int:
        return (stream + 1) * STREAM_FRAMES - self._frame_count + frame

    def compute_moda(self, run: Callable[[Tensor], HeadOutput]) -> float:
        scores = ObjectMetrics(MATCH_DISTANCE_M)
        for frame, images in enumerate(self.clip):
            detections = [
                complex(detection.x, detection.y)
                for detection in run(images).objects
                if detection.label == "person"
            ]
            for stream in range(STREAM_COUNT):
                inverse_rotation = np.exp(-2j * np.pi * stream / STREAM_COUNT)
                heading = np.exp(1j * self.rectified_cameras[stream].heading_rad)
                stream_detections = [
                    position * inverse_rotation + self._rig_position
                    for position in detections
                    if abs(np.angle(position / heading)) < np.pi / STREAM_COUNT
                ]
                scores.add_frame(
                    self._to_ground_points(stream_detections),
                    self._to_ground_points(self._labels[self._get_frame_number(frame, stream)]),
                )
        return float(scores.get_summary()["moda"])

    def _to_ground_points(self, positions: Sequence[complex]) -> list[GroundPoint]:
        left, right, near, far = self._area
        return [
            GroundPoint("person", position.real, position.imag)
            for position in positions
            if left <= position.real <= right and near <= position.imag <= far
        ]


def centre_grid_on_rig(file: ModelFile) -> ModelFile:
    """Return `file` with a grid centred on the rig. Weights and thresholds depend on neither."""
    config = ModelConfig.from_model_file(file)
    cells_per_side = 4 * math.ceil(MAX_RANGE_M / config.cell_size_m / 2)
    config = replace(config, corner_m=(-MAX_RANGE_M,) * 2, grid_size=(cells_per_side, cells_per_side))
    return replace(file, settings=asdict(config), rig=None)


def build_decoder(file: ModelFile, plaza: PlazaWorkload, *, dense: bool) -> DistilledDecoder:
    decoder = DistilledDecoder(file, FusionSettings(dense=dense), plaza.clip.device)
    decoder.configure_geometry(
        {camera.name: (camera, decoder.config.build_frustum()) for camera in plaza.rectified_cameras}
    )
    return decoder


def build_sparse_pipeline(
    file: ModelFile, plaza: PlazaWorkload
) -> tuple[Callable[[Tensor], HeadOutput], DistilledEncoder]:
    """Return the encoder and the decoder in one CUDA graph, as PerceptionPipeline runs them."""
    encoder = DistilledModel(file, BackboneSettings(), plaza.clip.device).create_encoder(
        STREAM_COUNT, *plaza.clip.shape[2:4]
    )
    encoder.set_cameras(plaza.rectified_cameras, plaza.valid_masks)
    decoder = build_decoder(file, plaza, dense=False)
    graph = FusedGraph(decoder)

    def run_frame(images: Tensor) -> HeadOutput:
        encoder.frames.copy_(images)
        layers = zip(plaza.rectified_cameras, graph.run_encoder(encoder), strict=True)
        inputs = {camera.name: SequencedLayer(layer, 0) for camera, layer in layers}
        return graph.run_decoder(inputs, decoder.config.classes)

    return run_frame, encoder


def build_dense_graph(file: ModelFile, plaza: PlazaWorkload) -> Callable[[Tensor], HeadOutput]:
    """Return both networks as dense baselines, with this project's lifting, full pooling and decoding."""
    device, decoder = plaza.clip.device, build_decoder(file, plaza, dense=True)
    network = DistilledModel(file, BackboneSettings(), device).network
    network.normalize, network.trunk.normalize = network.trunk.normalize, torch.nn.Identity()
    encoder = DenseBaseline(network, plaza.clip[0])
    head = build_fused_network(
        trace_module(load_network(DistilledBevNetwork, file, DECODER_KEY, device), [decoder.network.input])
    )
    layers, cameras = IncrementalLifter(decoder.config, STREAM_COUNT, device), tuple(range(STREAM_COUNT))
    layers.valid_mask.copy_(compute_valid_mask(plaza.valid_masks, decoder.config.build_frustum()))
    gain = decoder.projection.compute_gain(torch.ones(STREAM_COUNT, dtype=torch.bool, device=device)).half()

    def run_network() -> None:
        layers(encoder.run_network().contiguous(memory_format=torch.channels_last), None)
        pooled = pool(decoder.projection.scatter_map, layers.depth[None], layers.context[None])[0] * gain
        decoder.submit_output(head(pooled.permute(0, 3, 1, 2)), layers)

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        run_network()
        graph, _ = capture_graph(run_network, device)

    def run_frame(images: Tensor) -> HeadOutput:
        encoder.frames.copy_(images)
        graph.replay()
        return decoder.postprocessor.decode_output(cameras)

    run_frame.buffer_owner = run_network  # keeps the tensors that the graph reads alive
    return run_frame


def build_dense_default_model(model: str, plaza: PlazaWorkload) -> Callable[[Tensor], object]:
    """Return the default model's dense baseline backbone and its graphed transformer, without fusion."""
    device = plaza.clip.device
    detr = load_model(BackboneSettings(model=model, dense=True), device).detr
    backbone, transformer = DenseBaseline(detr.backbone, plaza.clip[0]), detr.transformer
    features = backbone(plaza.clip[0])
    positions, dtype = (
        transformer.build_positional_weights(*features.shape[2:]),
        transformer.input_projection.weight.dtype,
    )
    transform = GraphedFunction(lambda: transformer(features.to(dtype), positions), device)
    return lambda images: (backbone(images), transform())


def time_rounds(run: Callable[[Tensor], object], clip: Tensor) -> np.ndarray:
    return np.concatenate([time_frames(run, clip) for _ in range(1 + ROUNDS)][1:])


def benchmark_gpu(file: ModelFile, plaza: PlazaWorkload, teacher: str) -> None:
    file = centre_grid_on_rig(file)
    run_sparse, encoder = build_sparse_pipeline(file, plaza)
    runs = {"fitted, change-driven": run_sparse, "fitted, dense CUDA graph": build_dense_graph(file, plaza)}
    work_shares = [(run_sparse(images), encoder.work_share)[1] for images in plaza.clip]
    print(f"{np.mean(work_shares[1:]):.0%} of the backbone's work is done.", flush=True)
    modas = {name: f"{plaza.compute_moda(run):.3f}" for name, run in runs.items()}
    runs["default model, dense"] = build_dense_default_model(teacher, plaza)
    print_header("Run", "Mean, ms", "99th percentile", "Relative time", "MODA")
    means = []
    for name, run in runs.items():
        times = time_rounds(run, plaza.clip)
        means.append(times.mean())
        metrics = means[-1], np.percentile(times, 99), means[-1] / means[0]
        print_row(name, *(f"{value:.2f}" for value in metrics), modas.get(name, ""))


def benchmark_pipeline(model: Path, camera: Camera, video: Sequence[np.ndarray], device: str) -> None:
    settings = {"model": str(model), "device": device}
    pipeline = PerceptionPipeline(BackboneSettings(**settings), FusionSettings(**settings), [camera.name])
    writer, times_s, work_shares, message_sizes = FeaturesWriter(), [], [], []
    for frame_number, pixels in enumerate(video, 1):
        frame_set = FrameSet(
            frame_number * PERIOD_NS, {camera.name: Frame(camera, frame_number * PERIOD_NS, pixels, "bgr8")}
        )
        start = time.perf_counter()
        output = pipeline.process(frame_set).backbone
        times_s.append(time.perf_counter() - start)
        [features] = output.features
        work_shares.append(output.work_share)
        message_sizes.append(
            len(serialize_message(FEATURES_TYPE, writer.encode_features(features, work_shares[-1])))
        )
    layer = features.model_layer
    dense_layer_bytes = layer.depth.nbytes + layer.context.nbytes
    print_header(
        "Frames per second", "Mean, ms", "99th percentile", "Work", "Mean message, kB", "Of the full layer"
    )
    times = 1e3 * np.array(times_s[1:])
    metrics = 1e3 / times.mean(), times.mean(), np.percentile(times, 99)
    print_row(
        *(f"{value:.1f}" for value in metrics),
        f"{np.mean(work_shares[1:]):.0%}",
        f"{np.mean(message_sizes) / 1e3:.0f}",
        f"{np.mean(message_sizes) / dense_layer_bytes:.1%}",
    )


@torch.no_grad()
def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("where", choices=["gpu", "cpu"])
    parser.add_argument("fitted", type=Path, help="the fitted model's file")
    arguments = parser.parse_args()
    if arguments.where == "cpu":
        [camera] = load_rig(arguments.data / "plaza" / "calibration.json").calibrated()
        benchmark_pipeline(
            arguments.fitted,
            camera,
            load_frames(arguments.data / "plaza" / "view001.avi")[HELD_OUT_START_FRAME:],
            "cpu",
        )
        return
    file = ModelFile.read(arguments.fitted)
    plaza = PlazaWorkload(arguments.data, ModelConfig.from_model_file(file).input_size, select_device("cuda"))
    benchmark_gpu(file, plaza, arguments.model or BackboneSettings().model)


if __name__ == "__main__":
    main()
