"""End-to-end tests of `replay`, with a tiny model that detects one person in every image."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from rosbags.highlevel import AnyReader

from bev_fusion.outputs.messages import OUTPUTS, SCAN, VOXELS
from bev_fusion.settings import FusionSettings
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from test.support.bags import HEIGHT, WIDTH, BagBuilder, K, get_stamp_ns
from test.support.command_line import run_cli
from test.support.tiny_model import write_tiny_model

REPOSITORY = Path(__file__).parents[2]
FRAME_COUNT = 5
AREA = ["--area", "-1", "9.5", "-4", "-0.0"]
OUTPUT_FILES = ["detections.csv", "preview.mp4", "bev_bag/bev_bag.mcap", "bev_bag/metadata.yaml"]


@pytest.fixture(scope="module")
def model_options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_tiny_model(directory)
    return ["--model", str(directory), "--input-size", str(HEIGHT), str(WIDTH)]


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    builder = BagBuilder(FRAME_COUNT).add_camera("a").add_camera("b", "image_raw/compressed")
    return builder.save(tmp_path_factory.mktemp("input") / "bag")


def start_replay_process(*arguments, **environment):
    """Start replay in a subprocess, with default SIGINT handling even if pytest runs as a background job."""
    command = [sys.executable, "-m", "delta_tools", "replay", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, cwd=REPOSITORY, env=os.environ | environment, text=True, **options)


def run_replay_process(*arguments, **environment):
    """Return the exit status, standard output, the lines on standard error, and the imported modules."""
    process = start_replay_process(*arguments, PYTHONPROFILEIMPORTTIME="1", **environment)
    output, stderr = process.communicate()
    imports = {
        line.rpartition("|")[2].strip() for line in stderr.splitlines() if line.startswith("import time")
    }
    messages = [line for line in stderr.splitlines() if line.strip() and not line.startswith("import time")]
    return process.returncode, output, messages, imports


def run_replay(*arguments):
    return run_cli("replay", *arguments)


@pytest.fixture(scope="module")
def first_run(bag, model_options, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("first") / "out"
    status, output, messages, imports = run_replay_process(
        bag, "--out", output_directory, *AREA, *model_options
    )
    assert status == 0, messages
    return output_directory, output, messages, imports


def read_detection_rows(output_directory):
    with (output_directory / "detections.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_report(output_directory):
    return json.loads((output_directory / "report.json").read_text())


def test_replay_prints_progress_and_summary_without_importing_rclpy(first_run):
    output_directory, output, messages, imports = first_run
    assert f"{FRAME_COUNT}/{FRAME_COUNT}" in messages[-1]
    assert f"{FRAME_COUNT} frame sets from a, b" in output
    assert "torch" in imports
    assert "rclpy" not in imports
    written_files = {
        str(file.relative_to(output_directory)) for file in output_directory.rglob("*") if file.is_file()
    }
    assert written_files == {*OUTPUT_FILES, "report.json"}


def test_csv_has_one_detection_per_frame_set(first_run):
    rows = read_detection_rows(first_run[0])
    assert ",".join(rows[0]) == "stamp_ns,class,x,y,z,length,width,height,yaw,score"
    assert [(int(row["stamp_ns"]), row["class"]) for row in rows] == [
        (get_stamp_ns(i), "person") for i in range(FRAME_COUNT)
    ]
    for row in rows:
        assert 2 < float(row["x"]) < 5
        assert -1 < float(row["y"]) < 0  # right of the image centre
        assert float(row["z"]) == pytest.approx(float(row["height"]) / 2, abs=1e-3)


def test_report_contains_counts_timings_and_settings(first_run):
    report = read_report(first_run[0])
    assert report["frame_sets"] == report["detections"] == report["cameras"]["b"]["frames"] == FRAME_COUNT
    assert 0 <= report["work_skipped"] < 1
    assert report["timings"]["backbone_ms"]["median"] > 0
    assert report["settings"]["area"] == [-1, 9.5, -4, 0]
    assert report["warnings"] == []


def test_output_bag_embeds_its_definitions_and_matches_the_csv(first_run):
    with AnyReader([first_run[0] / "bev_bag"]) as reader:
        assert {name: (info.msgtype, info.msgcount) for name, info in reader.topics.items()} == {
            f"/{topic}": (output.message_type, FRAME_COUNT)
            for topic, output in OUTPUTS.items()
            if topic not in (SCAN, VOXELS)
        }
        last_messages = {
            connection.topic: reader.deserialize(data, connection.msgtype)
            for connection, _, data in reader.messages()
        }
    row, grid = read_detection_rows(first_run[0])[-1], last_messages["/bev/occupancy"]
    centre = last_messages["/bev/detections"].detections[0].bbox.center.position
    assert (centre.x, centre.y) == pytest.approx((float(row["x"]), float(row["y"])), abs=1e-4)
    assert grid.data[int((centre.y + 4) / 0.1) * grid.info.width + int((centre.x + 1) / 0.1)] == 100


def test_preview_has_one_frame_per_frame_set(first_run):
    with pytest.importorskip("av").open(first_run[0] / "preview.mp4") as video:
        assert [frame.time for frame in video.decode(video=0)] == pytest.approx(
            [i / 10 for i in range(FRAME_COUNT)]
        )


def test_output_files_are_deterministic(first_run, bag, model_options, tmp_path):
    assert run_replay(bag, "--out", tmp_path, *AREA, *model_options) == 0
    for name in OUTPUT_FILES:
        assert (tmp_path / name).read_bytes() == (first_run[0] / name).read_bytes(), name


def test_results_are_replaced_only_with_overwrite(bag, model_options, tmp_path, device):
    for name in ("detections.csv", "preview.mp4", "notes.txt"):
        (tmp_path / name).write_text("old")
    arguments = [
        bag,
        "--out",
        tmp_path,
        *model_options,
        "--dense",
        "--no-preview",
        "--max-frames",
        2,
        "--device",
        device,
    ]
    assert "--overwrite" in run_replay(*arguments)
    assert (tmp_path / "detections.csv").read_text() == "old"
    assert run_replay(*arguments, "--overwrite") == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        "detections.csv",
        "report.json",
        "bev_bag",
        "notes.txt",
    }
    report = read_report(tmp_path)
    assert (report["frame_sets"], report["work_skipped"], len(read_detection_rows(tmp_path))) == (2, 0, 2)


def test_depth_produces_free_space_and_missing_depth_is_reported(model_options, tmp_path):
    builder = BagBuilder(6).add_camera("a").add_floor_depth("/a/depth/image_raw", "a_optical")
    del builder.messages[-4:]
    output_directory = tmp_path / "out"
    assert (
        run_replay(
            builder.save(tmp_path / "bag"),
            "--out",
            output_directory,
            "--dense",
            "--blind-radius-m",
            2.5,
            *AREA,
            *model_options,
        )
        == 0
    )
    with Bag(output_directory / "bev_bag") as output_bag:
        free_counts = [
            (message.parse_message().data == 0).sum()
            for message in output_bag.read_messages(["/bev/occupancy"])
        ]
    assert output_bag.topics["/bev/scan"].count == sum(map(bool, free_counts))
    assert min(free_counts[:2]) > 500
    assert free_counts[-1] == 0
    assert read_report(output_directory)["cameras"]["a"]["frames_with_depth"] == 2
    assert "4 of a's frames have no depth" in read_report(output_directory)["warnings"][0]


def test_rig_file_replaces_camera_info_and_tf(first_run, model_options, tmp_path):
    uncalibrated_bag = (
        BagBuilder(1).add_images("/a/image_raw", "").add_images("/b/image_raw", "").save(tmp_path / "bare")
    )
    sin, cos = 0.342, 0.9397
    pose = [[0, -sin, cos, 0], [-1, 0, 0, 0], [0, -cos, -sin, 2], [0, 0, 0, 1]]
    cameras = [
        {"name": name, "width": WIDTH, "height": HEIGHT, "K": K, "T_world_camera": pose} for name in "ab"
    ]
    (tmp_path / "rig.json").write_text(json.dumps({"cameras": cameras}))
    output_directory = tmp_path / "out"
    assert (
        run_replay(
            uncalibrated_bag,
            "--out",
            output_directory,
            "--rig",
            tmp_path / "rig.json",
            "--dense",
            *AREA,
            *model_options,
        )
        == 0
    )
    [row], expected = read_detection_rows(output_directory), read_detection_rows(first_run[0])[0]
    assert [float(row[axis]) for axis in "xy"] == pytest.approx(
        [float(expected[axis]) for axis in "xy"], abs=0.02
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--area", 3, -3, 0, 1], "minimum below its maximum"),
        (["--area", 0, 1e6, 0, 1e6], "smaller area"),
        (["--area", "-20,-10,5,15"], "No camera sees any of the area from x = -20 to -10"),
        (["--area=[3, -3, 0, 1]"], "minimum below its maximum"),
        (["--min-score", 7], "at most 1"),
        (["--classes", "car, persn"], "Did you mean 'person'"),
        (["--device", "tpu"], "tpu"),
        (["--frame", "floor"], "'floor'"),
        (["--rig", "absent.yaml"], "absent.yaml"),
        (["--model", "/absent"], "/absent"),
    ],
)
def test_invalid_option_is_rejected_without_output(bag, model_options, tmp_path, options, cause):
    assert cause in run_replay(bag, "--out", tmp_path / "out", *model_options, "--dense", *options)
    assert not list(tmp_path.iterdir())


def test_unknown_option_error_suggests_the_closest_match(bag, tmp_path, capsys):
    assert run_replay(bag, "--out", tmp_path, "--min-scor", 1) == 2
    assert "--min-score" in capsys.readouterr().err


def test_real_bags_without_usable_cameras_are_rejected(data_directory, tmp_path):
    bags = sorted((data_directory / "rosbags").iterdir())
    assert len(bags) >= 10
    for bag in bags:
        cause = "no calibration" if bag.name == "ait_images" else "no cameras"
        assert cause in run_replay(bag, "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_invalid_bag_is_rejected_in_one_line_before_torch_is_imported(tmp_path):
    bag = BagBuilder().add_camera_info("/camera_info", "a").add_images("/image", "a").save(tmp_path / "bag")
    status, _, [message], imports = run_replay_process(bag, "--out", tmp_path / "out")
    assert status == 1
    assert "no transform" in message
    assert "torch" not in imports


def test_unavailable_weights_are_reported_in_one_line(bag, tmp_path):
    status, _, [message], _ = run_replay_process(
        bag, "--out", tmp_path / "out", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    assert status == 1
    assert "could not be downloaded" in message
    assert not (tmp_path / "out").exists()


def test_help_lists_every_setting_without_loading_torch():
    status, output, _, imports = run_replay_process("--help")
    assert status == 0
    for setting in BackboneSettings.get_declared_settings() + FusionSettings.get_declared_settings():
        assert f"--{setting.name.replace('_', '-')} " in output
    assert not imports & {"torch", "cv2", "rclpy"}


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_removes_partial_output(model_options, tmp_path, stop_signal):
    bag = BagBuilder(250).add_camera("a").save(tmp_path / "bag")
    process = start_replay_process(bag, "--out", tmp_path / "out", "--dense", *model_options)
    while process.poll() is None and not list(tmp_path.glob("out/*/bev_bag")):
        time.sleep(0.05)
    process.send_signal(stop_signal)
    stderr = process.communicate()[1]
    assert process.returncode == 128 + stop_signal
    assert "Traceback" not in stderr
    assert not (tmp_path / "out").exists()
