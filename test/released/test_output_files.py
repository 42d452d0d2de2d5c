"""The released file names, keys, columns and topics in the commands' outputs and in label files."""

import json
import shutil

from rosbags.highlevel import AnyReader

from test.released import scene
from test.released.support import MODEL_PATH, RIG_PATH, assert_contains, run_cli

CAMERA_OPTIONS = ("--rig", RIG_PATH, "--camera", "east", "--camera", "south", "--device", "cpu")
REPLAY_KEYS = """frame_sets detections work_skipped timings cameras settings device model_hash ground_frame
    grid warnings bag"""
STAGE_TIMINGS = "decode_ms backbone_ms fusion_ms latency_ms input_wait_ms output_wait_ms"
METRICS = """moda modp precision recall map occupancy_iou free_iou false_free_rate free_recall agreement
    agreement_iou work_skipped latency_median_ms latency_p99_ms"""


def list_file_names(directory):
    return [path.name for path in directory.iterdir()]


def list_topics(bag_path):
    with AnyReader([bag_path]) as reader:
        return list(reader.topics)


def read_header(csv_path):
    return csv_path.read_text().splitlines()[0].split(",")


def test_make_bag_writes_released_topics(scene_bag):
    expected_topics = """/east/image_raw/compressed /east/camera_info /east/depth/image_raw/compressedDepth
        /east/depth/camera_info /tf_static /frame_number"""
    assert_contains(list_topics(scene_bag), expected_topics)


def test_replay_writes_released_files(scene_bag, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    output_directory = tmp_path / "output"
    run_cli("replay", scene_bag, *CAMERA_OPTIONS, "--model", MODEL_PATH, "--out", output_directory)
    assert (tmp_path / "cache/delta_perception").is_dir()
    assert_contains(list_file_names(output_directory), "detections.csv report.json bev_bag preview.mp4")
    header = ",".join(read_header(output_directory / "detections.csv")[:10])
    assert header == "stamp_ns,class,x,y,z,length,width,height,yaw,score"
    assert_contains(
        list_topics(output_directory / "bev_bag"),
        "/bev/occupancy /bev/obstacles /bev/detection_map /bev/detection_grid /bev/detections /bev/markers",
    )

    report = json.loads((output_directory / "report.json").read_text())
    assert report["format"] == 1
    assert_contains(report, REPLAY_KEYS)
    assert_contains(report["timings"], f"total_s start_up_s frame_sets_per_second {STAGE_TIMINGS}")
    for name in STAGE_TIMINGS.split():
        assert_contains(report["timings"][name], "mean median p90 p99 max")
    east, south = report["cameras"]["east"], report["cameras"]["south"]
    assert_contains(east, "topic frames frames_left_out depth_topic frames_with_depth")
    # The bag has depth for both cameras, and the rig file disables it for one.
    assert (east["frames_with_depth"], south.get("frames_with_depth", 0)) == (3, 0)


def test_evaluate_reads_released_columns_and_writes_released_files(scene_bag, tmp_path):
    """One bag for each of the label file's three time columns."""
    times = {"stamp_ns": scene.START_NS, "stamp_s": "1700000000.0", "frame": 0}
    options = ["--model", MODEL_PATH, "--agreement", "--lidar", "/east/depth/image_raw/compressedDepth"]
    options += ["--min", "recall=0.5", "--max", "false_free_rate=100%", "--jobs", 1]
    for column, value in times.items():
        rows = [f"{value},{x},suitcase,{x},{y}" for x, y, _ in scene.compute_box_centers(0)]
        (tmp_path / f"{column}.csv").write_text("\n".join([f"{column},id,class,x,y", *rows]))
        shutil.copytree(scene_bag, tmp_path / column)
    bag_paths, output_directory = [tmp_path / column for column in times], tmp_path / "output"
    options += ["--labels", tmp_path / "{name}.csv"]
    run_cli("evaluate", *bag_paths, *CAMERA_OPTIONS, *options, "--out", output_directory)
    assert_contains(list_file_names(output_directory), "report.html scores.csv report.json")
    assert_contains(read_header(output_directory / "scores.csv"), f"bag class error {METRICS}")

    report = json.loads((output_directory / "report.json").read_text())
    assert (report["format"], len(report["bags"])) == (1, 3)
    assert_contains(report, "passed jobs all_bags bags")
    for bag_report in report["bags"]:
        assert_contains(bag_report, f"{REPLAY_KEYS} figures checks passed labels lidar agreement")
        assert_contains(bag_report["figures"], METRICS)


def test_doctor_writes_released_files(scene_bag, tmp_path):
    run_cli("doctor", scene_bag, "--camera", "east", "--device", "cpu", "--out", tmp_path)
    assert_contains(list_file_names(tmp_path), "cameras.jpg top_view.jpg coverage.png rig.yaml report.txt")
