"""The fusion stage: converts the cameras' depth and context into grids and detections."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from bev_fusion.decoders.interface import HeadOutput, MotionCompensator
from bev_fusion.decoders.registry import load_decoder
from bev_fusion.grid import MIN_DEFAULT_CELL_M, Grid
from bev_fusion.layout import LayerGeometry
from bev_fusion.motion import EgoMotion, estimate_motion
from bev_fusion.occupancy.footprints import draw_footprints
from bev_fusion.occupancy.layers import (
    DetectionLayer,
    ModelOccupancyLayer,
    OccupancyInput,
    OccupancyLayer,
    RangeMeasurement,
    collect_evidence,
)
from bev_fusion.occupancy.range_layer import RangeLayer
from bev_fusion.pooling import VoxelGrid, map_from_points, pool
from bev_fusion.result import UNKNOWN, FusionResult
from bev_fusion.settings import FusionSettings
from bev_fusion.validation import validate_measured_layer
from delta_perception.cameras import load_rig
from delta_perception.cameras.rig import MAX_CAMERAS
from delta_perception.cuda import select_device
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures, CameraHealth, SparseLayer

# Motion error: below the first it is not compensated; the second is the maximum without compensation.
NEGLIGIBLE_ERROR_CELLS, MAX_ERROR_CELLS = 0.1, 0.5
INITIAL_RANGE_M = 20.0  # half the side of the placeholder grid that is used before the first result
HEALTH_FAULT_MESSAGES = {
    CameraHealth.COVERED: "has a uniform image. Uncover its lens, or check its exposure.",
    CameraHealth.FROZEN: "repeats one image. Restart its driver, or set frozen_after_s to 0 in a simulator.",
    CameraHealth.DARK: "is too dark to classify floor by colour. Add light, or turn learned_free_space off.",
    CameraHealth.STALLING: "has begun to repeat one image, so its learned free space is unreliable.",
}


type DecoderRunner = Callable[[Mapping[str, Any], tuple[str, ...]], HeadOutput]


class _CameraState(NamedTuple):
    features: CameraFeatures
    decoder_input: Any  # returned by the decoder's `validate_features`
    range_data: (
        tuple[CameraFeatures, SparseLayer] | None
    )  # may be from an earlier frame, if depth has a lower rate


class FusionStage:
    """Fuses each camera's latest features. It is stateful: call `process` from one thread.

    `create_unknown_result` and `scale_thresholds` may be called from any thread.
    """

    def __init__(self, settings: FusionSettings) -> None:
        if settings.rig and not settings.area:
            settings = replace(settings, area=load_rig(settings.rig).area)
        self.settings = settings
        self.device = select_device(settings.device)
        self.decoder = load_decoder(settings, self.device)
        self._occupancy_layers: list[OccupancyLayer] = [
            DetectionLayer(),
            ModelOccupancyLayer(),
            RangeLayer(self.device),
        ]
        self._camera_states: dict[str, _CameraState] = {}
        self._geometries: dict[str, LayerGeometry] = {}
        self._last_result: FusionResult | None = None

    def warm_up(self) -> None:
        """Initialize the device and pool once, so that a fault in either is raised before any input."""
        zeros = torch.zeros(1, 1, 1, 1, 1, 3, device=self.device)
        pool(
            map_from_points(zeros, VoxelGrid((0, 0, 0), (1, 1, 1), (1, 1, 1))),
            zeros[..., 0].clone(),
            zeros[..., 0].clone(),
        ).cpu()

    def reset(self) -> None:
        """Discard the stored features. The grid, the scatter maps and the compiled kernels are kept."""
        self._camera_states = {}
        self.decoder.reset()

    def scale_thresholds(self, scale: float) -> None:
        """Set `threshold_scale` to `scale` from the next frame set on. Thread-safe."""
        self.settings = replace(self.settings, threshold_scale=scale)

    @torch.no_grad()
    def process(
        self, features: Sequence[CameraFeatures], run_decoder: DecoderRunner | None = None
    ) -> FusionResult:
        """Fuse `features` with the other cameras' recent features. A clock jump before them resets the stage.

        `run_decoder` replaces the call of `decoder`. Features that raise InputError are not stored.
        """
        if not features:
            raise InputError("There are no features to fuse. Give the features of at least one camera.")
        if any(camera_features.after_jump for camera_features in features):
            self.reset()
        newest = max(features, key=lambda camera_features: camera_features.stamp_ns)
        states = self._camera_states | {
            camera_features.camera.name: self._build_camera_state(camera_features)
            for camera_features in features
        }
        # A stored stamp can also be later than the newest, after a bag has looped.
        states = {name: state for name, state in states.items() if self._is_recent(state.features, newest)}
        for state in states.values():
            _check_compatibility(state.features, newest)
        self._update_geometry(states, newest)
        self._camera_states = states

        decoder_inputs, exclusion_reasons = self._select_inputs(newest)
        self.decoder.scale_thresholds(self.settings.threshold_scale)
        output = (run_decoder or self.decoder)(decoder_inputs, newest.classes)
        grid = output.grid
        detection_map = (
            draw_footprints(grid, output.objects) if output.footprints is None else output.footprints
        )
        measurements = self._select_measurements(list(decoder_inputs), newest, grid)
        occupancy_input = OccupancyInput(grid, detection_map, output.occupancy, measurements)
        self._last_result = FusionResult(
            stamp_ns=newest.stamp_ns,
            ground_frame=newest.camera.ground_frame,
            grid=grid,
            cameras=tuple(decoder_inputs),
            classes=newest.classes,
            detections=tuple(
                detection
                for detection in output.objects
                if grid.x_min <= detection.x < grid.x_max and grid.y_min <= detection.y < grid.y_max
            ),
            occupancy=collect_evidence(self._occupancy_layers, occupancy_input).to_occupancy(),
            detection_map=detection_map,
            detection_grid=output.detection_grid,
            coverage=output.coverage,
            voxels=output.voxels,
            left_out=exclusion_reasons,
            odometry=newest.odometry,
            blind_radius_m=self.settings.blind_radius_m,
        )
        return self._last_result

    def create_unknown_result(self, stamp_ns: int) -> FusionResult | None:
        """Return an all-UNKNOWN result, to publish when input stops. None before the first result."""
        if (last := self._last_result) is None:
            return None
        return replace(
            last,
            stamp_ns=stamp_ns,
            cameras=(),
            detections=(),
            occupancy=np.full_like(last.occupancy, UNKNOWN),
            detection_map=np.full_like(last.detection_map, UNKNOWN),
            detection_grid=np.zeros_like(last.detection_grid),
            coverage=np.zeros_like(last.coverage),
            voxels=None,
            left_out={},
        )

    def _build_camera_state(self, features: CameraFeatures) -> _CameraState:
        """Validate `features`. Without a range layer, keep the camera's previous one if it is still valid."""
        decoder_input, layer = self.decoder.validate_features(features), validate_measured_layer(features)
        if layer is not None:
            return _CameraState(features, decoder_input, (features, layer))
        previous = self._camera_states.get(features.camera.name)
        is_unchanged = (
            previous and features.health.is_operational and previous.features.camera == features.camera
        )
        return _CameraState(
            features, decoder_input, previous.range_data if previous and is_unchanged else None
        )

    def _is_recent(self, features: CameraFeatures, newest: CameraFeatures) -> bool:
        return abs(newest.stamp_ns - features.stamp_ns) <= self.settings.max_age_s * 1e9

    def _estimate_motion(self, features: CameraFeatures, newest: CameraFeatures, grid: Grid) -> EgoMotion:
        motion = estimate_motion(features, newest, grid, self.settings.max_speed_m_s)
        return motion if motion.error_cells > NEGLIGIBLE_ERROR_CELLS else EgoMotion(0.0)

    def _select_inputs(self, newest: CameraFeatures) -> tuple[dict[str, Any], dict[str, str]]:
        """Return each active camera's decoder input, aligned with `newest`, and each exclusion's reason."""
        cell_size = self.settings.cell_size_m or MIN_DEFAULT_CELL_M
        side_cells = round(2 * INITIAL_RANGE_M / cell_size)
        grid = (
            self._last_result.grid
            if self._last_result
            else Grid(-INITIAL_RANGE_M, -INITIAL_RANGE_M, cell_size, side_cells, side_cells)
        )
        decoder_inputs, faults = {}, {}
        for name in self._geometries:
            if name not in self._camera_states:
                faults[name] = "has no frame within max_age_s of the newest. Check its driver and its clock."
                continue
            features, decoder_input, _ = self._camera_states[name]
            error_cells, current_from_previous = self._estimate_motion(features, newest, grid)
            compensated = None
            if current_from_previous is not None and isinstance(self.decoder, MotionCompensator):
                compensated = self.decoder.compensate_motion(decoder_input, current_from_previous)
            # Learned free space cannot be masked per camera, so a camera with unreliable colour is excluded.
            if features.health and (self.settings.learned_free_space or not features.health.is_operational):
                faults[name] = HEALTH_FAULT_MESSAGES[features.health]
            elif compensated is not None:
                decoder_inputs[name] = compensated
            elif error_cells <= MAX_ERROR_CELLS:
                decoder_inputs[name] = decoder_input
            else:
                fix = (
                    ", publish odometry on /tf, or lower max_speed_m_s"
                    if current_from_previous is None
                    else ""
                )
                faults[name] = (
                    f"is {(newest.stamp_ns - features.stamp_ns) / 1e6:.0f} ms older than the newest, and "
                    f"the robot may have moved by over half a cell. Synchronise the cameras{fix}."
                )
        return decoder_inputs, {name: f"Camera {name} {fault}" for name, fault in faults.items()}

    def _select_measurements(
        self, cameras: list[str], newest: CameraFeatures, grid: Grid
    ) -> dict[str, RangeMeasurement]:
        """Return the range layers of `cameras` that are recent and can be aligned with `newest`."""
        measurements = {}
        for name in cameras:
            if (range_data := self._camera_states[name].range_data) and self._is_recent(
                range_data[0], newest
            ):
                features, layer = range_data
                error_cells, current_from_previous = self._estimate_motion(features, newest, grid)
                if len(layer.pixels) and (
                    current_from_previous is not None or error_cells <= MAX_ERROR_CELLS
                ):
                    measurements[name] = RangeMeasurement(features.camera, layer, current_from_previous)
        return measurements

    def _update_geometry(self, states: dict[str, _CameraState], newest: CameraFeatures) -> None:
        """Reconfigure the decoder if a geometry changed. Inactive cameras are kept, so the grid is stable."""
        current = {
            name: (features.camera, features.model_layer.frustum) for name, (features, *_) in states.items()
        }
        if all(self._geometries.get(name) == geometry for name, geometry in current.items()):
            return
        ground = newest.camera.ground_frame, newest.camera.ground_z
        retained = {
            name: geometry
            for name, geometry in self._geometries.items()
            if (geometry[0].ground_frame, geometry[0].ground_z) == ground
        }
        geometries = dict(sorted((retained | current).items()))
        if len(geometries) > MAX_CAMERAS:
            raise InputError(
                f"Features have come from over {MAX_CAMERAS} cameras: {list(geometries)}. "
                "Split them between fusion nodes."
            )
        self.decoder.configure_geometry(geometries)
        self._geometries = geometries


def _check_compatibility(features: CameraFeatures, reference: CameraFeatures) -> None:
    """Raise InputError unless both cameras have the same model, classes and ground plane."""
    names = f"Cameras {features.camera.name} and {reference.camera.name}"
    if (features.model_hash, features.classes) != (reference.model_hash, reference.classes):
        raise InputError(
            f"{names} come from different models ({features.model_hash} with {len(features.classes)} "
            f"classes, and {reference.model_hash} with {len(reference.classes)}). Give every backbone the "
            "same model and classes."
        )
    ground_planes = [
        f"{camera.ground_frame!r} at z = {camera.ground_z:g}"
        for camera in (features.camera, reference.camera)
    ]
    if ground_planes[0] != ground_planes[1]:
        raise InputError(
            f"{names} have different ground planes ({' and '.join(ground_planes)}). Give every backbone "
            "the same frame and ground_height_m."
        )
