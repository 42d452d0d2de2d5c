"""`doctor` on bags that each contain one fault."""

import shlex
from dataclasses import replace

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from bev_fusion.grid import Grid
from delta_perception.cameras import Frame, Intrinsics, load_rig
from delta_perception.geometry.transforms import LINK_FROM_OPTICAL
from delta_tools.bags import BagWriter
from delta_tools.cli import app
from delta_tools.doctor.overlays import render_top_view
from test.support import messages
from test.support.scenes import SECOND_NS, make_camera

INTRINSICS = Intrinsics(96, 64, 70.0, 71.0, 47.0, 33.0, "plumb_bob", (-0.1, 0.02, 0.001, 0.0, 0.0))
CAMERAS = {
    "front": make_camera("front", (0.3, 0.1, 1.2), yaw=10, pitch=25, roll=3, intrinsics=INTRINSICS),
    "rear": make_camera("rear", (-0.4, 0, 2.0), yaw=170, pitch=90, intrinsics=INTRINSICS),
}
PERIOD_NS = SECOND_NS // 5


def write_bag(
    directory,
    *,
    has_info=True,
    has_extrinsics=True,
    delay_ns=0,
    image_stride=1,
    frame="rear_optical",
    has_stamps=True,
    intrinsics=INTRINSICS,
):
    """Write a two-camera bag. The keyword arguments inject faults into the rear camera."""
    frame_ids, rng = {"front": "front_optical", "rear": frame}, np.random.default_rng(0)
    links = [("base_link", frame_ids[name], camera.ground_from_camera) for name, camera in CAMERAS.items()][
        : 1 + has_extrinsics
    ]
    if frame == "rear_link":
        link_from_optical = np.eye(4)
        link_from_optical[:3, :3] = LINK_FROM_OPTICAL
        links.append((frame, "rear_optical", link_from_optical))
    with BagWriter(directory) as bag:
        bag.write("/tf_static", SECOND_NS, messages.make_tf_message(*links))
        for index in range(20):
            time_ns = 100 * SECOND_NS + index * PERIOD_NS
            for name in CAMERAS:
                is_front = name == "front"
                header = messages.make_header(
                    frame_ids[name], time_ns if is_front else (time_ns - delay_ns) * has_stamps
                )
                if is_front or has_info:
                    calibration = messages.make_camera_info(INTRINSICS if is_front else intrinsics)
                    bag.write(f"/{name}/camera_info", time_ns, replace(calibration, header=header))
                if is_front or index % image_stride == 0:
                    image = messages.make_image_message(rng.integers(0, 256, (64, 96, 3), np.uint8), "rgb8")
                    bag.write(f"/{name}/image_raw", time_ns, replace(image, header=header))
    return directory


def run_doctor_command(*arguments):
    """Run `doctor`. Return the exit code, the report joined into one line, and the report's lines."""
    result = CliRunner().invoke(app, ["doctor", "--device=cpu", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, " ".join(result.stdout.split()), result.stdout.splitlines()


@pytest.fixture
def disabled_overlays(monkeypatch):
    monkeypatch.setattr("delta_tools.doctor.run.draw_overlays", lambda *_: None)


def test_valid_bag_produces_overlays_and_equivalent_rig_file(tmp_path):
    bag, output_directory = write_bag(tmp_path / "it's a $(bag)"), tmp_path / "out; put"
    code, report, lines = run_doctor_command(bag, "--out", output_directory)
    assert (code, "Faults: 0. Warnings: 0." in report) == (0, True)
    assert "1.20 m over the ground of base_link, heading 10°, 25° down" in report
    assert shlex.split(lines[-1]) == [
        "delta-perception",
        "replay",
        str(bag),
        "--out=results",
        f"--rig={output_directory}/rig.yaml",
    ]
    assert all(
        cv2.imread(str(output_directory / name)).std() > 10
        for name in ("cameras.jpg", "top_view.jpg", "coverage.png")
    )
    for camera in load_rig(output_directory / "rig.yaml").calibrated():
        assert (camera.intrinsics, camera.ground_frame) == (INTRINSICS, "base_link")
        np.testing.assert_allclose(
            camera.ground_from_camera, CAMERAS[camera.name].ground_from_camera, atol=1e-4
        )


@pytest.mark.usefixtures("disabled_overlays")
@pytest.mark.parametrize(
    ("fault", "expected_code", "fragments"),
    [
        ({"has_info": False}, 1, ["no calibration has arrived on /rear/camera_info"]),
        ({"has_extrinsics": False}, 1, ["no transform from 'rear_optical'", "static_transform_publisher"]),
        (
            {"has_info": False, "has_extrinsics": False},
            1,
            ["no calibration has arrived", "no transform from"],
        ),
        ({"intrinsics": replace(INTRINSICS, width=64)}, 1, ["calibrated at 64x64"]),
        ({"frame": "rear_link"}, 1, ["is a link frame", "'rear_optical'"]),
        ({"delay_ns": 3 * SECOND_NS}, 1, ["stamps are 3.00 s behind those of front", "chrony"]),
        ({"delay_ns": 80_000_000}, 0, ["up to 80 ms apart", "Publish odometry"]),
        ({"has_stamps": False}, 1, ["stamps are zero"]),
        ({"image_stride": 3}, 0, ["7 of about 20 images"]),
    ],
)
def test_each_fault_is_reported_with_its_fix(tmp_path, fault, expected_code, fragments):
    exit_code, report, _ = run_doctor_command(write_bag(tmp_path / "bag", **fault), "--out", tmp_path / "out")
    assert (exit_code, [fragment for fragment in fragments if fragment not in report]) == (
        expected_code,
        [],
    ), report
    assert load_rig(tmp_path / "out/rig.yaml").names == ("front", "rear")


@pytest.mark.usefixtures("disabled_overlays")
def test_completed_rig_file_resolves_fault_and_is_not_overwritten(tmp_path):
    bag, rig = write_bag(tmp_path / "bag", has_extrinsics=False), tmp_path / "out/rig.yaml"
    run_doctor_command(bag, "--out", rig.parent)
    edited = rig.read_text().replace("# position", "position").replace("# roll_pitch", "roll_pitch")
    rig.write_text(edited)
    assert run_doctor_command(bag, "--out", rig.parent, "--overwrite", "--rig", rig)[0] == 0
    assert rig.read_text() == edited


@pytest.mark.usefixtures("disabled_overlays")
def test_frame_id_is_shell_quoted_in_suggested_command(tmp_path):
    name = 'rear\'; $(echo hello) "x"'
    lines = run_doctor_command(
        write_bag(tmp_path / "bag", has_extrinsics=False, frame=name), "--out", tmp_path / "out"
    )[2]
    (command,) = (line for line in lines if "static_transform_publisher" in line)
    assert shlex.split(command, comments=True)[-2:] == ["--child-frame-id", name]


@pytest.mark.usefixtures("disabled_overlays")
def test_nonexistent_gpu_is_reported_as_fault(tmp_path):
    code, report, _ = run_doctor_command(
        write_bag(tmp_path / "bag"), "--out", tmp_path / "out", "--device=cuda:99"
    )
    assert (code, "cuda:99" in report) == (1, True)


@pytest.mark.gpu
def test_working_gpu_is_reported(tmp_path):
    assert (
        "CuPy compiles"
        in run_doctor_command(write_bag(tmp_path / "bag"), "--out", tmp_path / "out", "--device=cuda")[1]
    )


def test_ground_marker_appears_at_its_position_in_top_view():
    camera, grid, marker = CAMERAS["front"], Grid.from_area((-1, 5, -2, 3), 0.02), np.array([2.0, 1.0])
    pose, pixels = np.array(camera.ground_from_camera), np.zeros((64, 96, 3), np.uint8)
    rotation, translation = cv2.Rodrigues(pose[:3, :3].T)[0], -pose[:3, :3].T @ pose[:3, 3]
    projected = cv2.projectPoints(
        np.append(marker, 0), rotation, translation, INTRINSICS.matrix, np.array(INTRINSICS.distortion)
    )[0]
    pixels[tuple(projected.ravel().round().astype(int)[::-1])] = 255
    colours, counts = render_top_view([Frame(camera, SECOND_NS, pixels)], grid)
    assert grid.compute_cell_centres((colours[..., 0] * counts).argmax()) == pytest.approx(marker, abs=0.05)
    assert not counts[:, :50].any()  # behind the camera
