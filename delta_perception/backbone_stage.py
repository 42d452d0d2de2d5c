"""The backbone stage: converts frame sets to each camera's depth and context."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import call

import numpy as np
import torch
from torch import Tensor

from delta_perception.cameras import Camera, DepthImage, Frame, FrameSet, RectifiedCamera
from delta_perception.cameras.exposure import GainController
from delta_perception.cameras.health import HealthMonitor
from delta_perception.cameras.rig import MAX_CAMERAS
from delta_perception.cameras.upload import ThreadedUpload
from delta_perception.cuda import select_device
from delta_perception.errors import InputError
from delta_perception.features import OBJECT_LAYER_NAME, CameraFeatures, CameraHealth, DenseLayer, SparseLayer
from delta_perception.models.interface import Encoder, Preprocessor
from delta_perception.models.registry import load_model
from delta_perception.range.height_classification import SurfaceLifter
from delta_perception.range.object_range import refine_object_ranges
from delta_perception.settings import BackboneSettings

WARM_UP_FRAMES = 2  # a dense one and a sparse one, each with its own CUDA graph


@dataclass(frozen=True, eq=False)
class CameraView:
    """The latest network input of one camera."""

    camera: RectifiedCamera
    pixels: np.ndarray  # uint8 RGB [row, column, 3]
    changed: np.ndarray  # bool [row, column]: the pixels that were recomputed


@dataclass(frozen=True, eq=False)
class BackboneOutput:
    """The features of one frame set, and the statistics of computing them."""

    features: list[CameraFeatures]  # one for each frame, in the rig's order
    work_share: float  # the fraction of the dense backbone's multiplications that was computed
    depth_faults: dict[str, str]  # by camera: why its latest depth image produced no free space


type EncoderRunner = Callable[[Encoder], Sequence[SparseLayer | DenseLayer]]


@dataclass
class _CameraPipeline:
    camera: Camera
    preprocessor: Preprocessor
    health_monitor: HealthMonitor
    surface_lifter: SurfaceLifter | None = None
    gain_controller: GainController = field(default_factory=GainController)
    missed_frame_set: bool = False  # it was absent from its group's last run, so a change mask was not sent

    @property
    def input_size(self) -> tuple[int, int]:
        return self.preprocessor.camera.height, self.preprocessor.camera.width


@dataclass(frozen=True)
class _CameraGroup:
    """The cameras with the same network input size, which run as one batch."""

    names: list[str]
    encoder: Encoder

    @cached_property
    def input_images(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.encoder.frames, strict=True))


class BackboneStage:
    """Encodes frame sets. It keeps each camera's previous frame as state, so call it from one thread."""

    def __init__(self, settings: BackboneSettings, camera_names: Sequence[str]) -> None:
        if len(camera_names) > MAX_CAMERAS:
            raise InputError(f"There are {len(camera_names)} cameras. Give at most {MAX_CAMERAS}.")
        self.settings = settings
        self.device = select_device(settings.device)
        # For FrameSetSynchronizer, so that an image is uploaded to the GPU as soon as it arrives.
        self.upload = partial(ThreadedUpload, device=self.device) if self.device.type == "cuda" else None
        self._camera_names = list(camera_names)
        self._model = load_model(settings, self.device)
        self.classes, self.model_hash = self._model.classes, self._model.hash
        self.warnings = self._model.warnings
        self._depth_faults: dict[str, str] = {}
        self._pipelines: dict[str, _CameraPipeline] = {}
        self._groups: dict[tuple[int, int], _CameraGroup] = {}
        self._sequences: Counter[str] = Counter()

    @torch.no_grad()
    def prepare_cameras(self, cameras: Iterable[Camera]) -> None:
        """Build any missing preprocessors and encoders for `cameras`, ahead of their first frame set."""
        changed_names = set()
        for camera in cameras:
            if camera.name not in self._camera_names:
                raise InputError(
                    f"Camera {camera.name} is not one of this rig's: {', '.join(self._camera_names)}."
                )
            if camera.name not in self._pipelines or self._pipelines[camera.name].camera != camera:
                if self._model.rig and not self.settings.allow_other_rig:
                    self._model.rig.validate_camera(camera)
                # Keep the health state: the extrinsics may change while the camera is frozen.
                previous = self._pipelines.get(camera.name)
                health_monitor = (
                    previous.health_monitor if previous else HealthMonitor(self.settings.frozen_after_s)
                )
                self._pipelines[camera.name] = _CameraPipeline(
                    camera, self._model.create_preprocessor(camera), health_monitor
                )
                changed_names.add(camera.name)
        if changed_names:
            self._update_groups(changed_names)

    def process(self, frame_set: FrameSet[Frame]) -> list[CameraFeatures]:
        """Return the features of each frame in `frame_set`, in the rig's order."""
        return self.encode_frames(frame_set).features

    @torch.no_grad()
    def encode_frames(self, frame_set: FrameSet[Frame], run_encoder: EncoderRunner = call) -> BackboneOutput:
        """Like `process`, but also return statistics. `run_encoder` replaces each call of an encoder."""
        frames = frame_set.frames
        for name, frame in frames.items():
            if name != frame.camera.name:
                raise InputError(
                    f"frame_set.frames[{name!r}] is a frame of camera {frame.camera.name}. Use each frame's "
                    "camera name as its key."
                )
        if frame_set.after_jump:
            self.reset()
        self.prepare_cameras(frame.camera for frame in frames.values())
        layers: dict[str, SparseLayer | DenseLayer] = {}
        weighted_work, total_weight = 0.0, 0
        for group in self._groups.values():
            encoder = group.encoder
            if frames.keys().isdisjoint(group.names):
                continue
            present_names = [name for name in frames if name in group.input_images]
            for name in present_names:
                self._pipelines[name].gain_controller.update(frames[name])
                self._pipelines[name].health_monitor.update(frames[name])
            # The upload of the last image to arrive may still be in progress, so preprocess it last.
            for name in sorted(present_names, key=lambda name: _is_uploading(frames[name])):
                pipeline = self._pipelines[name]
                pipeline.preprocessor(frames[name], pipeline.gain_controller.gain, group.input_images[name])
            encoder.scale_thresholds(self.settings.threshold_scale)
            for name, layer in zip(group.names, run_encoder(encoder), strict=True):
                pipeline = self._pipelines[name]
                layers[name] = _clear_change_mask(layer) if pipeline.missed_frame_set else layer
                pipeline.missed_frame_set = name not in frames
            weighted_work += encoder.work_share * encoder.frames.numel()
            total_weight += encoder.frames.numel()
        self._sequences.update(frames.keys())
        features = [
            self._build_features(name, layers[name], frame_set)
            for name in self._camera_names
            if name in frames
        ]
        return BackboneOutput(features, weighted_work / max(total_weight, 1), dict(self._depth_faults))

    def reset(self) -> None:
        """Reset the state from previous frames. Keep the encoders, and which cameras are frozen."""
        for pipeline in self._pipelines.values():
            pipeline.gain_controller = GainController()
            pipeline.health_monitor.reset_clock()
        for group in self._groups.values():
            group.encoder.reset()

    def scale_thresholds(self, scale: float) -> None:
        """Set `threshold_scale` to `scale` from the next frame set on. Thread-safe."""
        self.settings = replace(self.settings, threshold_scale=scale)

    def get_camera_view(self, name: str) -> CameraView:
        """Copy camera `name`'s network input from the device, after a frame set that contained it."""
        pipeline = self._pipelines[name]
        group = self._groups[pipeline.input_size]
        index = group.names.index(name)
        images = group.encoder.frames[index], group.encoder.get_changed_input()[index]
        return CameraView(
            pipeline.preprocessor.camera, *(image.to("cpu", copy=True).numpy() for image in images)
        )

    def _build_features(
        self, name: str, model_layer: SparseLayer | DenseLayer, frame_set: FrameSet[Frame]
    ) -> CameraFeatures:
        pipeline, frame = self._pipelines[name], frame_set.frames[name]
        camera, range_layer = pipeline.preprocessor.camera, None
        if frame.depth is not None and pipeline.health_monitor.health.is_operational:
            if isinstance(model_layer, SparseLayer) and model_layer.name == OBJECT_LAYER_NAME:
                model_layer = refine_object_ranges(
                    model_layer, camera, frame.camera, frame.depth, self.settings.obstacle_min_height_m
                )
            range_layer = self._classify_depth(pipeline, frame.depth)
        return CameraFeatures(
            camera=camera,
            stamp_ns=frame.stamp_ns,
            sequence=self._sequences[name],
            model_hash=self.model_hash,
            classes=self.classes,
            health=pipeline.health_monitor.health,
            model_layer=model_layer,
            source=self._camera_names[0],
            set_stamp_ns=frame_set.stamp_ns,
            set_size=len(frame_set.frames),
            odometry=frame.odometry,
            range_layer=range_layer,
            after_jump=frame_set.after_jump,
        )

    def _classify_depth(self, pipeline: _CameraPipeline, depth: DepthImage) -> SparseLayer:
        """Return the range layer of `depth`, and record the fault if it produced no free space."""
        if pipeline.surface_lifter is None or not pipeline.surface_lifter.is_compatible(depth):
            heading = pipeline.preprocessor.camera.heading_rad
            pipeline.surface_lifter = SurfaceLifter(
                pipeline.camera, heading, depth, self.settings, self.device
            )
        range_layer = pipeline.surface_lifter(
            depth, with_floor=pipeline.health_monitor.health != CameraHealth.STALLING
        )
        name, fault = pipeline.camera.name, pipeline.surface_lifter.fault
        self._depth_faults.pop(name, None)
        if fault:
            self._depth_faults[name] = f"Camera {name} gives no free space: it {fault}"
        return range_layer

    def _update_groups(self, changed_names: set[str]) -> None:
        names_by_size = defaultdict(list)
        for name in sorted(self._pipelines):  # the fusion stage's order, which avoids a copy of dense layers
            names_by_size[self._pipelines[name].input_size].append(name)
        self._groups = {
            input_size: group
            for input_size, group in self._groups.items()
            if group.names == names_by_size.get(input_size)
        }
        for input_size, names in names_by_size.items():
            is_new = input_size not in self._groups
            if is_new:
                self._groups[input_size] = _CameraGroup(
                    names, self._model.create_encoder(len(names), *input_size)
                )
            elif changed_names.isdisjoint(names):
                continue
            encoder = self._groups[input_size].encoder
            preprocessors = [self._pipelines[name].preprocessor for name in names]
            encoder.set_cameras(
                [preprocessor.camera for preprocessor in preprocessors],
                torch.stack([preprocessor.valid_mask for preprocessor in preprocessors]),
            )
            if is_new and self.device.type == "cuda":
                for _ in range(WARM_UP_FRAMES):
                    encoder()
            encoder.reset(
                None if is_new else [index for index, name in enumerate(names) if name in changed_names]
            )


def _is_uploading(frame: Frame) -> bool:
    return frame.pending_upload is not None and not frame.pending_upload.done()


def _clear_change_mask(layer: SparseLayer | DenseLayer) -> SparseLayer | DenseLayer:
    return replace(layer, changed=None) if isinstance(layer, DenseLayer) else layer
