"""Runs every check, and writes the report, the images and the rig file."""

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from delta_perception.cameras import Frame, Rig, load_rig
from delta_perception.errors import InputError
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_perception.ros.program import require_ros
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.doctor.calibration import check_cameras, read_sample
from delta_tools.doctor.check_results import (
    CheckResult,
    TopicStatistics,
    escape_unprintable,
    format_check_results,
)
from delta_tools.doctor.depth import check_depth
from delta_tools.doctor.host import check_device
from delta_tools.doctor.overlays import CAMERAS_FILE, COVERAGE_FILE, TOP_VIEW_FILE, draw_overlays
from delta_tools.doctor.rig_template import format_rig_template
from delta_tools.doctor.timing import check_timing
from delta_tools.output_directory import stage_output_directory

REPORT_FILE, RIG_FILE = "report.txt", "rig.yaml"
FILE_DESCRIPTIONS = {
    CAMERAS_FILE: "a ground grid on each camera",
    TOP_VIEW_FILE: "the cameras stitched from above",
    COVERAGE_FILE: "the number of cameras that cover each position",
    RIG_FILE: "a rig file template",
}


def run_doctor(
    bag_path: Path | None,
    output_directory: Path,
    settings: BackboneSettings,
    selected_cameras: Sequence[str],
    seconds: float,
    *,
    overwrite: bool,
    use_depth: bool,
) -> tuple[str, bool]:
    """Check `bag_path`, or the live graph if it is None. Return the report, and whether it has a fault."""
    input_rig = load_rig(settings.rig) if settings.rig else None
    # With a rig file as input, none is written, since both may have the same path.
    file_names = [name for name in FILE_DESCRIPTIONS if name != RIG_FILE or not input_rig]
    with (
        stage_output_directory(
            output_directory, [*file_names, REPORT_FILE], overwrite=overwrite
        ) as staging_directory,
        ExitStack() as stack,
    ):
        statistics = TopicStatistics(is_live=bag_path is None)
        bag = (
            stack.enter_context(Bag(bag_path)) if bag_path else _record_live_graph(stack, seconds, statistics)
        )
        if bag:
            try:
                rig = find_cameras(bag, input_rig, selected=selected_cameras, depth=use_depth)
                frames = _run_checks(bag, rig, settings, seconds, statistics)
            except InputError as error:
                statistics.check_results.append(CheckResult(DiagnosticLevel.ERROR, str(error)))
            else:
                _write_files(rig, frames, settings, staging_directory)
            statistics.check_results += [
                CheckResult(DiagnosticLevel.WARN, warning) for warning in bag.warnings
            ]
        results = sorted(
            dict.fromkeys([check_device(settings.device), *statistics.check_results]),
            key=lambda result: result.level,
        )
        counts = Counter(result.level for result in results)
        lines = [
            *format_check_results(results),
            "",
            f"Faults: {counts[DiagnosticLevel.ERROR]}. Warnings: {counts[DiagnosticLevel.WARN]}.",
        ]
        lines += [
            f"{escape_unprintable(str(output_directory / name))}: {FILE_DESCRIPTIONS[name]}"
            for name in file_names
            if (staging_directory / name).exists()
        ]
        if not counts[DiagnosticLevel.ERROR]:
            command = _format_next_command(
                bag_path, Path(settings.rig or output_directory / RIG_FILE), settings, selected_cameras
            )
            command += " --no-depth" if bag_path and not use_depth else ""
            lines += ["", "If the images look correct, continue with:", f"  {escape_unprintable(command)}"]
        report = "\n".join(lines)
        (staging_directory / REPORT_FILE).write_text(report + "\n", encoding="utf-8")
    return report, bool(counts[DiagnosticLevel.ERROR])


def _record_live_graph(stack: ExitStack, seconds: float, statistics: TopicStatistics) -> Bag | None:
    require_ros()
    from delta_tools.ros.graph_recorder import record_graph

    directory = Path(stack.enter_context(TemporaryDirectory(prefix="delta_perception_doctor_")), "bag")
    if not record_graph(directory, seconds, statistics):
        return None
    bag = stack.enter_context(Bag(directory))
    bag.path = Path("the ROS graph")  # shown in error messages
    return bag


def _run_checks(
    bag: Bag, rig: Rig, settings: BackboneSettings, seconds: float, statistics: TopicStatistics
) -> list[Frame]:
    frames, results = check_cameras(rig, read_sample(bag, rig, seconds, statistics), settings)
    results += check_depth(rig, frames, settings)
    is_on_robot = any("base_" in frame.camera.ground_frame for frame in frames)
    odometry = next((frame.odometry for frame in frames if frame.odometry), None)
    if odometry:
        results.append(CheckResult(DiagnosticLevel.OK, f"There is odometry, in the frame {odometry.frame}."))
    statistics.check_results += [
        *results,
        *check_timing(rig, statistics, lacks_odometry=is_on_robot and not odometry),
    ]
    return frames


def _write_files(rig: Rig, frames: list[Frame], settings: BackboneSettings, directory: Path) -> None:
    if frames:
        draw_overlays(frames, rig.area, directory)
    ground_frame = frames[0].camera.ground_frame if frames else settings.frame or "base_link"
    text = format_rig_template(rig, {frame.camera.name: frame.camera for frame in frames}, ground_frame)
    (directory / RIG_FILE).write_text(text, encoding="utf-8")


def _format_next_command(
    bag_path: Path | None, rig_path: Path, settings: BackboneSettings, selected_cameras: Sequence[str]
) -> str:
    values = {
        "rig": rig_path.expanduser().absolute(),
        "frame": settings.frame,
        "ground_height_m": settings.ground_height_m,
    }
    overrides = {name: value for name, value in values.items() if value}
    if bag_path is None:
        launch = ["ros2", "launch", "delta_perception", "perception.launch.py", "rviz:=true"]
        return shlex.join([*launch, *(f"{name}:={value}" for name, value in overrides.items())])
    options = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]
    options += [f"--camera={name}" for name in selected_cameras if settings.rig]
    return shlex.join(["delta-perception", "replay", str(bag_path.absolute()), "--out=results", *options])
