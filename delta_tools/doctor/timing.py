"""Checks image delivery, and the consistency of the stamps."""

import shlex
from collections.abc import Iterator

import numpy as np

from bev_fusion.fusion_stage import MAX_ERROR_CELLS
from bev_fusion.grid import MIN_DEFAULT_CELL_M
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Rig, RigCamera
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_perception.ros.transport.dds_profile import get_profile_variables
from delta_perception.sync.synchronizer import MAX_DEPTH_SKEW_NS
from delta_tools.doctor.check_results import CheckResult, MessageTiming, TopicStatistics

MIN_MESSAGE_COUNT = 4
MAX_LOSS_FRACTION = 0.1
LARGE_MESSAGE_BYTES = 250_000  # two of these fill Fast DDS's default shared memory segment
MAX_LIVE_IMAGE_AGE_S = 1.0


def build_large_message_result(cause: str) -> CheckResult:
    """Return an error result that states `cause`, and how to stop DDS from dropping large messages."""
    return CheckResult(
        DiagnosticLevel.ERROR,
        f"{cause} DDS drops large messages unless their publisher has enough buffer space. Over a network, "
        "use the compressed topic. On one computer with Fast DDS, start the driver after:",
        shlex.join(["export", *(f"{name}={path}" for name, path in get_profile_variables().items())]),
    )


def check_timing(rig: Rig, statistics: TopicStatistics, *, lacks_odometry: bool) -> Iterator[CheckResult]:
    """Yield the results of the stamp, message loss and inter-camera skew checks.

    `lacks_odometry` is true if the rig is on a robot without odometry.
    """
    timings_by_camera = {}
    for camera in rig.cameras:
        timings = statistics.timings[camera.image_topic]
        stamps = _get_stamps_ns(timings)
        if len(timings) and (
            np.median(stamps) <= 0 or (len(timings) > 1 and np.median(np.diff(stamps)) <= 0)
        ):
            text = "its stamps are zero or do not advance. Set header.stamp in its driver."
            yield CheckResult(DiagnosticLevel.ERROR, f"Camera {camera.name}: {text}")
        elif timings:
            timings_by_camera[camera.name] = timings
            yield from _check_delivery(camera, statistics)
    if timings_by_camera:
        yield from _check_skew(timings_by_camera, statistics.is_live, lacks_odometry)


def _get_stamps_ns(timings: list[MessageTiming]) -> np.ndarray:
    return np.array([timing.stamp_ns for timing in timings], np.int64)


def _check_delivery(camera: RigCamera, statistics: TopicStatistics) -> Iterator[CheckResult]:
    topic, image_stamps = camera.image_topic, _get_stamps_ns(statistics.timings[camera.image_topic])
    info_stamps = _get_stamps_ns(statistics.timings[camera.info_topic])
    # A driver gives each image and its camera_info the same stamp, and the latter is too small to be dropped.
    sent_stamps = np.union1d(
        image_stamps, info_stamps if np.isin(image_stamps, info_stamps).mean() > 0.5 else image_stamps
    )
    if len(sent_stamps) >= MIN_MESSAGE_COUNT:
        intervals = np.diff(sent_stamps)
        expected_count = np.maximum(np.round(intervals / np.median(intervals)), 1).sum() + 1
        rate_hz = 1e9 * (expected_count - 1) / (sent_stamps[-1] - sent_stamps[0])
        cause = (
            f"Camera {camera.name}: {len(image_stamps)} of about {expected_count:.0f} images arrived "
            f"on {topic}."
        )
        if expected_count - len(image_stamps) <= max(MAX_LOSS_FRACTION * expected_count, 2):
            yield CheckResult(DiagnosticLevel.OK, f"Camera {camera.name}: {rate_hz:.1f} Hz on {topic}.")
        elif statistics.message_bytes[topic] < LARGE_MESSAGE_BYTES:
            yield CheckResult(
                DiagnosticLevel.WARN, f"{cause} Check its link, and the load on its driver's computer."
            )
        else:
            result = build_large_message_result(
                f"{cause} Each is {statistics.message_bytes[topic] / 1e6:.1f} MB."
            )
            yield result if statistics.is_live else result._replace(level=DiagnosticLevel.WARN)
    depth_stamps = _get_stamps_ns(statistics.timings[camera.depth_topic])
    if len(depth_stamps) and (skew_ns := _compute_skew_ns(image_stamps, depth_stamps)) > MAX_DEPTH_SKEW_NS:
        yield CheckResult(
            DiagnosticLevel.ERROR,
            f"Camera {camera.name}: its depth is stamped {skew_ns / 1e6:.0f} ms from its images, and is used "
            f"only within {MAX_DEPTH_SKEW_NS / 1e6:.0f} ms. Turn on the driver's synchronisation.",
        )


def _compute_skew_ns(first_stamps: np.ndarray, second_stamps: np.ndarray) -> float:
    """Return the median offset between a stamp of the slower stream and the nearest stamp of the faster."""
    slower, faster = sorted((first_stamps, second_stamps), key=len)
    return float(np.median([abs(faster - stamp).min() for stamp in slower]))


def _check_skew(
    timings_by_camera: dict[str, list[MessageTiming]], is_live: bool, lacks_odometry: bool
) -> Iterator[CheckResult]:
    ages_s = {
        name: float(np.median([timing.arrival_ns - timing.stamp_ns for timing in timings])) / 1e9
        for name, timings in timings_by_camera.items()
    }
    median_camera = sorted(ages_s, key=ages_s.__getitem__)[(len(ages_s) - 1) // 2]
    if is_live and abs(ages_s[median_camera]) > MAX_LIVE_IMAGE_AGE_S:
        yield CheckResult(
            DiagnosticLevel.WARN,
            f"Images are stamped {_format_offset(ages_s[median_camera])} this computer's clock. With a "
            "simulator or a bag, set use_sim_time. Otherwise synchronise the computers with chrony or PTP.",
        )
    skews_s = []
    for name, timings in timings_by_camera.items():
        if abs(offset_s := ages_s[name] - ages_s[median_camera]) > FusionSettings.max_age_s:
            yield CheckResult(
                DiagnosticLevel.ERROR,
                f"Camera {name}: when its images arrive, their stamps are {_format_offset(offset_s)} those "
                f"of {median_camera}, so it would be excluded. Stamp them all from one clock, synchronise "
                "the computers with chrony or PTP, or raise max_age_s for a slow link.",
            )
        else:
            skews_s.append(
                _compute_skew_ns(_get_stamps_ns(timings), _get_stamps_ns(timings_by_camera[median_camera]))
                / 1e9
            )
    text = f"The cameras' stamps are up to {1e3 * max(skews_s):.0f} ms apart."
    if lacks_odometry and max(skews_s) * FusionSettings.max_speed_m_s > MAX_ERROR_CELLS * MIN_DEFAULT_CELL_M:
        fix = "Publish odometry on /tf, or trigger the cameras together."
        yield CheckResult(
            DiagnosticLevel.WARN, f"{text} Without odometry the older ones would be excluded. {fix}"
        )
    elif len(skews_s) == len(timings_by_camera) > 1:
        yield CheckResult(DiagnosticLevel.OK, text)


def _format_offset(age_s: float) -> str:
    return f"{abs(age_s):.2f} s {'behind' if age_s > 0 else 'ahead of'}"
