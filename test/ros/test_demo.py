import subprocess
import sys

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")

from delta_perception.cameras import load_rig
from delta_tools.demo.recording import fetch_wheel, write_bag


def run_demo(*arguments, working_directory):
    command = [sys.executable, "-m", "delta_tools", "demo", *map(str, arguments)]
    return subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=False)


@pytest.mark.timeout(1800)
def test_demo_writes_an_image_a_video_and_a_summary_and_keeps_earlier_runs(model_parameters, tmp_path):
    earlier_summary = tmp_path / "demo-output/run-1/summary.txt"
    earlier_summary.parent.mkdir(parents=True)
    earlier_summary.write_text("mine")
    rejected = run_demo("--out", earlier_summary.parent, working_directory=tmp_path)
    assert (rejected.returncode, "--overwrite" in rejected.stderr) == (1, True)

    finished = run_demo(
        "--frames", 2, "--model", model_parameters["model"], "--device", "cpu", working_directory=tmp_path
    )
    assert finished.returncode == 0, finished.stderr
    out = tmp_path / "demo-output/run-2"
    assert (out / "summary.txt").read_text() == finished.stdout
    assert "Played 2 frame sets of 4 cameras" in finished.stdout
    assert cv2.imread(str(out / "preview.png")).std() > 20
    assert cv2.VideoCapture(str(out / "preview.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 2
    assert earlier_summary.read_text() == "mine"


def test_wheel_calibration_matches_the_reference(data_directory, tmp_path):
    rig = write_bag(fetch_wheel(), tmp_path / "bag", frame_count=1, step=1)
    for actual, expected in zip(
        rig.cameras, load_rig(data_directory / "lab/calibration.json").cameras, strict=True
    ):
        assert (actual.name, actual.intrinsics.width) == (expected.name, expected.intrinsics.width)
        np.testing.assert_allclose(actual.ground_from_camera, expected.ground_from_camera, atol=1e-6)
        np.testing.assert_allclose(actual.intrinsics.matrix, expected.intrinsics.matrix, atol=1e-4)
        np.testing.assert_allclose(actual.intrinsics.distortion, expected.intrinsics.distortion, atol=1e-8)
