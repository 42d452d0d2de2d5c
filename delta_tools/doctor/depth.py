"""Compares each camera's pose with the floor in its depth image, and checks the scan's blind radius."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from bev_fusion.grid import FREE, OCCUPIED, Grid
from bev_fusion.occupancy.layers import OccupancyInput, RangeMeasurement, collect_evidence
from bev_fusion.occupancy.range_layer import RangeLayer
from bev_fusion.occupancy.scan import compute_scan
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Camera, DepthImage, Frame, Rig
from delta_perception.cameras.rectification import rectify_camera
from delta_perception.geometry.transforms import LINK_FROM_OPTICAL
from delta_perception.range.depth_image import compute_depth_rays
from delta_perception.range.ground_estimation import MIN_MEASURED_FRACTION, GroundEstimator, Plane, fit_plane
from delta_perception.range.height_classification import SurfaceLifter
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_perception.settings import BackboneSettings
from delta_tools.doctor.check_results import CheckResult

CPU = torch.device("cpu")
RANSAC_ITERATIONS = 4000
INLIER_DISTANCE_RATIO = 0.008  # of the median distance, so that the depth's unit does not matter
MIN_FLOOR_FRACTION = 0.08
HEIGHT_TOLERANCE_M, ANGLE_TOLERANCE_DEG = 0.05, 1.0
MAX_PLAUSIBLE_HEIGHT_M = 30
CELL_SIZE_M, CANDIDATE_RADIUS_COUNT, MIN_BEARING_FRACTION = 0.1, 15, 0.8


def check_depth(rig: Rig, frames: Sequence[Frame], settings: BackboneSettings) -> Iterator[CheckResult]:
    """Yield the results of the floor, unit and scan checks for `frames`."""
    rig_file_cameras = {camera.name for camera in rig.cameras if camera.ground_from_camera}
    measurements = {}
    for frame in frames:
        camera, is_confirmed = frame.camera, False
        if frame.depth:
            rectified_camera = rectify_camera(camera, 96, 128)
            lifter = SurfaceLifter(camera, rectified_camera.heading_rad, frame.depth, settings, CPU)
            layer = lifter(frame.depth)
            result = _check_floor(camera, frame.depth, lifter.fault, settings)
            is_confirmed = result.level == DiagnosticLevel.OK
            yield result
            if len(layer.pixels):
                measurements[camera.name] = RangeMeasurement(rectified_camera, layer, None)
        yield from _check_units(
            camera, is_from_rig_file=camera.name in rig_file_cameras, is_confirmed=is_confirmed
        )
    if measurements:
        yield _check_scan(measurements, settings.max_depth_m)


def _get_camera_height(camera: Camera) -> float:
    return camera.ground_from_camera[2][3] - camera.ground_z


def _compute_roll_and_pitch_deg(camera: Camera, up: np.ndarray) -> np.ndarray:
    """Return the roll and pitch, in the rig file's convention, over a floor with the unit normal `up`."""
    x, y, z = LINK_FROM_OPTICAL @ np.array(camera.ground_from_camera)[:3, :3].T @ up
    return np.degrees([math.atan2(y, z), math.atan2(-x, math.hypot(y, z))])


def _fit_lowest_plane(points: np.ndarray) -> Plane | None:
    """Fit the lowest large plane, not the largest: the floor may have fewer points than a table."""
    inlier_distance = INLIER_DISTANCE_RATIO * float(np.median(np.hypot(points[:, 0], points[:, 1])))
    floor, remaining = None, points
    while (fit := fit_plane(remaining, inlier_distance, RANSAC_ITERATIONS)) and (
        len(fit[1]) >= MIN_FLOOR_FRACTION * len(points)
    ):
        floor = fit[0]
        remaining = remaining[remaining[:, 2] < floor.compute_heights(remaining) - 3 * inlier_distance]
    return floor


def _check_floor(camera: Camera, depth: DepthImage, fault: str, settings: BackboneSettings) -> CheckResult:
    name, height = f"Camera {camera.name}", _get_camera_height(camera)
    rays = compute_depth_rays(camera, *depth.values.shape[::-1]) * depth.metres_per_unit
    estimator = GroundEstimator(rays, height, settings.obstacle_min_height_m, settings.max_depth_m)
    points, measured_fraction = estimator.sample_points(depth.values)
    if not len(points) or measured_fraction < MIN_MEASURED_FRACTION:
        return CheckResult(
            DiagnosticLevel.ERROR,
            f"{name}: its depth is almost entirely invalid where the ground should be, so it gives no free "
            "space. Check the sensor's emitter and range, and that nothing covers it.",
        )
    floor = _fit_lowest_plane(points)
    if floor is None or floor.offset_m >= height:
        return CheckResult(
            DiagnosticLevel.ERROR if fault else DiagnosticLevel.WARN,
            f"{name}: no level floor is found in its depth, which lies a median of "
            f"{np.median(np.linalg.norm(points - (0, 0, height), axis=1)):.3g} m away. Face it towards open "
            "floor. If it does, check its pose and the depth's unit.",
        )
    up = np.array([-floor.slope_x, -floor.slope_y, 1]) * math.cos(math.radians(floor.tilt_deg))
    measured_height = (height - floor.offset_m) * up[2]
    (roll, pitch), (calibrated_roll, calibrated_pitch) = (
        _compute_roll_and_pitch_deg(camera, normal) for normal in (up, np.eye(3)[2])
    )
    text = (
        f"{name}: by its depth it is {measured_height:.2f} m over the floor "
        f"({measured_height - height:+z.2f} m from its calibration), with a pitch of {pitch:z.1f}° "
        f"({pitch - calibrated_pitch:+z.1f}°) and a roll of "
        f"{roll:z.1f}° ({math.remainder(roll - calibrated_roll, 360):+z.1f}°)."
    )
    fixes = ["Give it that pitch and roll."] if floor.tilt_deg > ANGLE_TOLERANCE_DEG else []
    if abs(measured_height - height) > HEIGHT_TOLERANCE_M:
        fixes.append(
            f"Set its z to {measured_height + camera.ground_z:.2f}, or correct ground_height_m. "
            f"If {height:.2f} m is right, its depth reads {measured_height / height:.2g} times the true "
            "distance: 16-bit depth must be in millimetres, and 32-bit in metres."
        )
    if fault or height > settings.max_depth_m > measured_height:
        return CheckResult(
            DiagnosticLevel.ERROR, f"{text} It gives no free space with this pose. {' '.join(fixes) or fault}"
        )
    return CheckResult(DiagnosticLevel.WARN if fixes else DiagnosticLevel.OK, " ".join([text, *fixes]))


def _check_units(camera: Camera, *, is_from_rig_file: bool, is_confirmed: bool) -> Iterator[CheckResult]:
    """Warn of a height that looks like centimetres, and of rig file angles that look like radians.

    `is_confirmed` means that the measured floor agrees with the camera's pose.
    """
    if (height := _get_camera_height(camera)) > MAX_PLAUSIBLE_HEIGHT_M and not is_confirmed:
        yield CheckResult(
            DiagnosticLevel.WARN,
            f"Camera {camera.name} is {height:.0f} m over the ground. If that is centimetres, give its "
            f"position in metres ({height / 100:.2f}).",
        )
    forward = np.array(camera.ground_from_camera)[:2, 2]
    yaw = math.atan2(forward[1], forward[0])
    angles = np.array([*_compute_roll_and_pitch_deg(camera, np.eye(3)[2]), math.degrees(yaw)])
    is_fractional = abs(angles * 2 - (angles * 2).round()) > 0.01  # degrees are usually multiples of 0.5
    unchecked = slice(2 if is_confirmed else 0, None)  # the floor does not constrain yaw
    if (
        is_from_rig_file
        and abs(angles).max() <= math.tau
        and (is_fractional & (abs(angles) > 0.1))[unchecked].any()
    ):
        given_text, converted_text = (
            ", ".join(f"{angle:z.4g}" for angle in values.round(4)) for values in (angles, np.degrees(angles))
        )
        yield CheckResult(
            DiagnosticLevel.WARN,
            f"Camera {camera.name}: its roll, pitch and yaw of [{given_text}] degrees look like radians. "
            f"If they are, write roll_pitch_yaw_deg: [{converted_text}].",
        )


def _check_scan(measurements: dict[str, RangeMeasurement], max_range_m: float) -> CheckResult:
    """Check that the default `blind_radius_m` gives a non-empty laser scan, or suggest a radius that does."""
    half_side = min(max_range_m, 20.0)
    grid, default_radius = (
        Grid.from_area((-half_side, half_side, -half_side, half_side), CELL_SIZE_M),
        FusionSettings.blind_radius_m,
    )
    inputs = OccupancyInput(grid, range_measurements=measurements)
    occupancy = collect_evidence([RangeLayer(CPU)], inputs).to_occupancy()

    def count_bearings(radius: float) -> int:
        scan = compute_scan(grid, occupancy, radius)
        return int(np.isfinite(scan.ranges).sum()) if scan else 0

    if count := count_bearings(default_radius):
        return CheckResult(
            DiagnosticLevel.OK, f"With blind_radius_m at {default_radius:g}, the scan has {count} bearings."
        )
    free_distances, occupied_distances = (
        np.hypot(*grid.compute_cell_centres(np.flatnonzero(occupancy == state)).T)
        for state in (FREE, OCCUPIED)
    )
    if not len(free_distances):
        return CheckResult(
            DiagnosticLevel.WARN,
            f"There is no scan: no floor is measured within {half_side:g} m of the ground frame's origin.",
        )
    radii = (free_distances.min() + CELL_SIZE_M * np.arange(CANDIDATE_RADIUS_COUNT)).round(1).tolist()
    counts = np.array([count_bearings(radius) for radius in radii])
    cause = (
        f"There is no scan with blind_radius_m at its default of {default_radius:g}: the nearest floor is "
        f"{free_distances.min():.1f} m from the ground frame's origin"
    )
    if not counts.any():
        obstacle_text = (
            f", and an obstacle at {occupied_distances.min():.1f} m" if len(occupied_distances) else ""
        )
        return CheckResult(
            DiagnosticLevel.WARN, f"{cause}{obstacle_text}. Try on open floor, and mask the robot's own body."
        )
    best_index = int((counts >= MIN_BEARING_FRACTION * counts.max()).argmax())
    return CheckResult(
        DiagnosticLevel.WARN,
        f"{cause}. blind_radius_m: {radii[best_index]:g} gives {counts[best_index]} bearings. "
        "A costmap then also clears the unobserved ground within it, so prefer tilting the camera down.",
    )
