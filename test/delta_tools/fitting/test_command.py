import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from delta_perception.cameras.rectification import rectify_camera
from delta_perception.errors import InputError
from delta_perception.models.model_file import ModelFile
from delta_tools.bags.video_bag import START_NS
from delta_tools.fitting import teacher
from delta_tools.fitting.command import EXIT_POOR_MODEL
from delta_tools.fitting.recordings import Recordings
from delta_tools.fitting.report import FitReport
from delta_tools.fitting.request import FitRequest
from test.delta_tools.fitting.rigs import get_backbone_source
from test.support import simulated_rig
from test.support.command_line import run_cli
from test.support.recordings import add_messages, make_point_cloud
from test.support.simulated_rig import AREA, PERIOD_NS, SimulatedRig
from test.support.tiny_model import write_tiny_model

RIG = SimulatedRig(image_size=(64, 80), object_count=3)


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bags")
    return [replace(RIG, layout_seed=layout).write_bag(directory / f"bag{layout}", 30) for layout in (0, 1)]


@pytest.fixture
def fit_command(tmp_path, monkeypatch):
    """A function that runs `fit` on small images, with a teacher that detects nothing."""
    monkeypatch.setattr("delta_perception.models.detection2d.encoder.SHORT_SIDE", 64)
    options = ["--model", write_tiny_model(tmp_path / "teacher"), "--min-score", 1, "--device", "cpu"]
    options += ["--trunk", get_backbone_source(), "--area", *AREA, "--cell-size-m", 0.25, "--steps", 10]
    return lambda *arguments: run_cli("fit", *options, "--out", tmp_path / "out.safetensors", *arguments)


def test_poor_model_is_reported_and_has_no_free_space(fit_command, bags, tmp_path, capsys):
    model_path = tmp_path / "out.safetensors"
    assert fit_command(*bags) == EXIT_POOR_MODEL
    report, progress = capsys.readouterr()
    assert "Cameras: east, south, as images of 80x64" in progress
    assert "Trained on 48 frame sets. On 12 held-out" in report
    assert "POOR: its occupancy IoU is under" in report
    assert [camera.name for camera in ModelFile.read(model_path).rig.cameras] == ["east", "south"]
    replay_arguments = [
        "replay",
        bags[0],
        "--out",
        tmp_path / "replay",
        "--model",
        model_path,
        "--no-preview",
        "--dense",
        "--max-frames",
        2,
    ]
    assert "has not learned free space" in run_cli(*replay_arguments, "--learned-free-space")
    assert "Leave max_range_m at 60" in run_cli(*replay_arguments, "--max-range-m", 15)
    assert "learned obstacles from 0.1 to 2 m" in run_cli(*replay_arguments, "--obstacle-min-height-m", 0.02)
    assert run_cli(*replay_arguments) == 0
    assert "came out poor when it was fitted: its occupancy IoU" in capsys.readouterr().err


def test_insufficient_training_data_is_rejected_with_hint(fit_command, bags, tmp_path):
    assert "has 30 frame sets, and fitting needs at least 60. Record" in fit_command(bags[0])
    assert "Record people or vehicles" in fit_command(*bags, "--no-depth")
    empty_bag = replace(RIG, object_count=0).write_bag(tmp_path / "empty", 30)
    assert "held out, has no labels to validate a model on" in fit_command(
        bags[0], empty_bag, "--frozen-after-s", 0
    )
    assert not list(tmp_path.glob("*out*"))


def test_invalid_options_are_rejected_before_training(fit_command, bags, tmp_path):
    save_file({"conv1.weight": torch.zeros(3)}, tmp_path / "other.safetensors")
    assert "has no conv1.weight of shape" in fit_command(*bags, "--trunk", tmp_path / "other.safetensors")
    assert "cannot be read" in fit_command(*bags, "--trunk", tmp_path / "missing.safetensors")
    assert "each only once" in fit_command(bags[0], bags[0])
    assert "the same recording" in fit_command(*bags, shutil.copytree(bags[0], tmp_path / "copy"))
    assert "multiples of 16" in fit_command(*bags, "--input-size", 70, 80)
    assert "no point cloud on /points" in fit_command(*bags, "--lidar", "/points")
    assert "for running a model" in fit_command(*bags, "--learned-free-space")
    [recording] = bags[0].glob("*.mcap")
    assert "never replaced" in fit_command(*bags, "--out", recording, "--overwrite")
    colour_only_bag = RIG.write_bag(tmp_path / "colour", 3, with_depth=False)
    assert "colour has no depth or lidar" in fit_command(*bags, colour_only_bag)
    larger_image_bag = replace(RIG, image_size=(96, 120)).write_bag(tmp_path / "larger", 3)
    assert "images of 120x96, but initially of 80x64" in fit_command(*bags, larger_image_bag)
    (tmp_path / "out.safetensors").write_text("mine")
    assert "exists" in fit_command(*bags)


@pytest.mark.parametrize(
    ("frame", "delay_s", "cause"), [("unmounted", 0, "unmounted"), ("world", 37, "stamped within 60 ms")]
)
def test_unusable_lidar_is_rejected_with_cause(fit_command, tmp_path, frame, delay_s, cause):
    bag, points = RIG.write_bag(tmp_path / "bag", 4, with_depth=False), np.array([[1.0, 2, 0.5]])
    add_messages(bag, [("/points", START_NS, make_point_cloud(points, START_NS + delay_s * 10**9, frame))])
    error_text = fit_command(bag)
    assert "No cloud on /points" in error_text
    assert cause in error_text


def test_bags_of_different_rigs_are_rejected(fit_command, bags, tmp_path, monkeypatch):
    monkeypatch.setitem(simulated_rig.CAMERA_POSITIONS, "east", (4.6, 1.8, 3.2))
    moved_camera_bag = replace(RIG, layout_seed=5).write_bag(tmp_path / "moved", 3)
    assert "camera east moves in the frame 'world'" in fit_command(*bags, moved_camera_bag)


def test_single_point_cloud_topic_is_selected_and_two_require_lidar_option(tmp_path):
    bag, points = RIG.write_bag(tmp_path / "bag", 4, with_depth=False), np.array([[1.0, 2, 0.5]])
    stamps_ns = [START_NS + frame * PERIOD_NS for frame in (0, 2)]
    add_messages(
        bag,
        [
            ("/points", stamp_ns, make_point_cloud(points, stamp_ns, "east_optical_frame"))
            for stamp_ns in stamps_ns
        ],
    )
    with ExitStack() as exit_stack:
        clouds = [
            recorded.load_cloud()
            for recorded in Recordings(FitRequest([bag], tmp_path), exit_stack).read_frame_sets()
        ]
        assert not Recordings(FitRequest([bag], tmp_path, use_depth=False), exit_stack).has_ranges
    camera = rectify_camera(RIG.cameras[0], *RIG.image_size)
    assert [cloud is None for cloud in clouds] == [False, True, False, True]
    assert np.allclose(clouds[2], camera.position + points @ camera.rotation.T)
    add_messages(bag, [("/map_points", START_NS, make_point_cloud(points, START_NS, "world"))])
    with ExitStack() as exit_stack, pytest.raises(InputError, match="Select one with --lidar"):
        Recordings(FitRequest([bag], tmp_path), exit_stack)


@pytest.mark.parametrize("count", [60, 61, 700, 5_000, 10**7])
@pytest.mark.parametrize("sample_bytes", [10**5, 2 * 10**7])
def test_selected_frame_sets_are_bounded_and_held_out_indices_are_last(count, sample_bytes):
    training_indices, held_out_indices = teacher.select_frame_sets(count, sample_bytes, torch.device("cuda"))
    assert len(training_indices) >= teacher.MIN_TRAINING_SAMPLES
    assert len(held_out_indices) >= teacher.MIN_HELD_OUT_SAMPLES
    assert (
        0
        == min(training_indices)
        < max(training_indices)
        < min(held_out_indices)
        < max(held_out_indices)
        < count
    )
    assert len(training_indices | held_out_indices) <= min(720, teacher.MAX_BYTES // sample_bytes)


def test_low_person_recall_fails_despite_high_overall_moda():
    classes = {"car": {"labels": 900, "recall": 1.0}, "person": {"labels": 50, "recall": 0.1}}
    report = FitReport(100, 30, {"labels": 950, "moda": 0.95, "classes": classes}, None, False, 0.2)
    assert report.failed_checks == ["it finds under 50% of the class person"]
