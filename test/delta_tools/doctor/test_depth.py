"""`doctor` compares a camera's pose with the floor in its depth image."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from delta_perception.cameras import Intrinsics
from delta_tools.bags import BagWriter
from delta_tools.cli import app
from test.delta_tools.doctor.test_bags import run_doctor_command
from test.support import messages
from test.support.rooms import make_box, make_random_image, render_depth
from test.support.scenes import SECOND_NS, make_camera
from test.support.tiny_model import write_tiny_model

CAMERA = make_camera(
    position=(0, 0, 1.4), pitch=20, intrinsics=Intrinsics(160, 120, 130.0, 130.0, 80.3, 60.0)
)
DEPTH = render_depth(CAMERA, [make_box(2.5, -0.7, 1.2, 0.7)])


@pytest.fixture
def bag_factory(tmp_path, monkeypatch):
    monkeypatch.setattr("delta_tools.doctor.run.draw_overlays", lambda *_: None)

    def write_bag_and_rig(z=1.4, pitch=20, scale=1, depth_topic="/front/depth/image_raw"):
        messages_by_topic = {
            "camera_info": messages.make_camera_info(CAMERA.intrinsics),
            "image_raw": messages.make_image_message(make_random_image(CAMERA), "rgb8"),
            "depth/image_raw": messages.make_image_message(DEPTH * np.float32(scale), "32FC1"),
        }
        with BagWriter(tmp_path / "bag") as bag:
            for stamp_ns in range(SECOND_NS, 2 * SECOND_NS, SECOND_NS // 4):
                for topic, message in messages_by_topic.items():
                    bag.write(
                        f"/front/{topic}",
                        stamp_ns,
                        replace(message, header=messages.make_header("front_optical", stamp_ns)),
                    )
        (tmp_path / "rig.yaml").write_text(
            f"cameras:\n  - {{name: front, image_topic: /front/image_raw, depth_topic: {depth_topic},\n"
            f"     position: [0, 0, {z}], roll_pitch_yaw_deg: [0, {pitch}, 0]}}\n"
        )
        return tmp_path / "bag", "--rig", tmp_path / "rig.yaml", "--out", tmp_path / "out"

    return write_bag_and_rig


@pytest.mark.parametrize(
    ("fault", "expected_code", "fragments"),
    [
        ({}, 0, ["1.40 m over the floor (+0.00 m", "the nearest floor is 1.5 m", "blind_radius_m: 1.6"]),
        ({"z": 0.7}, 1, ["Set its z to 1.40"]),
        ({"pitch": 30}, 1, ["pitch of 20.0° (-10.0°)", "Give it that pitch"]),
        ({"pitch": 0.3491}, 1, ["look like radians", "[0, 20, 0]"]),
        ({"z": 140}, 1, ["in metres (1.40)"]),
        ({"scale": 4}, 1, ["reads 4 times the true distance"]),
        ({"scale": 0.1}, 1, ["reads 0.1 times the true distance"]),
        ({"scale": np.nan}, 1, ["almost entirely invalid"]),
        ({"depth_topic": "none"}, 0, ["no depth, so", "Warnings: 0"]),
    ],
)
def test_floor_is_measured_and_each_fault_is_reported_with_its_fix(
    bag_factory, fault, expected_code, fragments
):
    exit_code, report, _ = run_doctor_command(*bag_factory(**fault))
    assert (exit_code, [fragment for fragment in fragments if fragment not in report]) == (
        expected_code,
        [],
    ), report


def test_suggested_no_depth_option_resolves_missing_depth_topic(bag_factory):
    arguments = bag_factory(depth_topic="/typo")
    assert "--no-depth" in run_doctor_command(*arguments)[1]
    assert run_doctor_command(*arguments, "--overwrite", "--no-depth")[0] == 0


def test_replay_warns_of_a_floor_that_contradicts_the_calibration(bag_factory, tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("model"))
    options = "--model", model, "--input-size", 64, 96, "--device=cpu", "--no-preview"
    result = CliRunner().invoke(app, ["replay", *map(str, (*bag_factory(z=0.7), *options))])
    assert "Warning: Camera front gives no free space: it measures a floor that is 1.40 m" in result.output
