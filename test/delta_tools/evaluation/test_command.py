"""`delta-perception evaluate` on one bag."""

import csv
from html.parser import HTMLParser
from unittest.mock import patch

import numpy as np
import pytest

from delta_perception.interfaces import build_header_fields
from delta_perception.sync.sensor_input import TF_MESSAGE
from delta_tools.bags.records import DETECTIONS, OCCUPANCY_GRID
from test.support.bags import START_NS, BagBuilder, get_stamp_ns
from test.support.command_line import run_cli
from test.support.lift_splat_models import write_tiny_lift_splat
from test.support.recordings import make_point_cloud

INJECTION_NAME = '=1+1<script>"&$x^$'


class ReportPageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def create_builder_with_side_frame():
    """Return a BagBuilder with the frame `side` at (10, 0, 1), rotated by 90 degrees about z."""
    transform = {"translation": {"x": 10.0, "z": 1.0}, "rotation": {"z": 0.5**0.5, "w": 0.5**0.5}}
    stamped = {
        "header": build_header_fields(START_NS, "world"),
        "child_frame_id": "side",
        "transform": transform,
    }
    return (
        BagBuilder()
        .add_camera("a")
        .add_message("/tf_static", START_NS, TF_MESSAGE, {"transforms": [stamped]})
    )


def to_side_frame(x, y, z=0.0):
    return y, 10 - x, z - 1


def get_match_counts(report):
    objects = report["bags"][0]["labels"]["objects"]
    return objects["matches"], objects["misses"], objects["false_positives"]


def test_replay_detections_score_perfectly_and_pass_limits(evaluate_command, bag, detections_csv):
    status, report = evaluate_command(
        bag, "--labels", detections_csv, "--min", "moda=1", "--max", "latency_p99_ms=1e6"
    )
    [bag_report] = report["bags"]
    assert (status, report["passed"], bag_report["warnings"], get_match_counts(report)) == (
        0,
        True,
        [],
        (4, 0, 0),
    )
    assert [bag_report["figures"][name] for name in ("moda", "modp", "map")] == pytest.approx(
        [1, 1, 1], abs=1e-3
    )
    for stage in ("decode", "backbone", "fusion", "latency"):
        assert (
            0 < bag_report["timings"][f"{stage}_ms"]["median"] <= bag_report["timings"][f"{stage}_ms"]["p99"]
        )


def test_violated_limit_fails_and_report_shows_worst_frame_with_escaped_names(
    evaluate_command, person_position, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    bag = BagBuilder().add_camera(INJECTION_NAME).save(tmp_path / "bag").rename("@bag<b>")
    rows = [
        ("frame", "class", "x", "y"),
        (0, "Pedestrian", *person_position),
        (0, INJECTION_NAME, 1, 1),
        (1, "", "", ""),
    ]
    rows += [(2, "person", 7, 2), (2, "person", 50, 2), (9, "person", 1, 1)]
    with (tmp_path / "+labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    status, report = evaluate_command(bag, "--labels", "+labels.csv", "--min", "moda=0.5")
    assert (status, get_match_counts(report)) == (3, (1, 1, 2))
    labels = report["bags"][0]["labels"]
    assert [frame["frame_set"] for frame in labels["worst_frames"]] == [2]
    assert (labels["objects"]["labels_outside_area"], labels["objects"]["labels_of_other_classes"]) == (
        1,
        {INJECTION_NAME: 1},
    )
    stderr = capsys.readouterr().err
    assert "moda is -0.5, and must be at least 0.5" in stderr
    assert "1 of the 4 timestamps" in stderr

    page = ReportPageParser(tmp_path / "out" / "report.html")
    assert f"{INJECTION_NAME} (1)" in page.text
    assert f"/{INJECTION_NAME}/image_raw" in page.text
    assert not page.tags & {"script", "link", "iframe"}
    assert {link.partition(";")[0] for link in page.links} == {"data:image/svg+xml", "data:image/jpeg"}
    with (tmp_path / "out" / "scores.csv").open(newline="") as file:
        bag_row, class_row = csv.DictReader(file)
    assert (bag_row["bag"], bag_row["source"], bag_row["moda"]) == ("'@bag<b>", "'+labels.csv", "-0.5")
    assert (class_row["class"], class_row["misses"]) == ("person", "1")


def test_detection_topic_is_transformed_through_tf_and_paired_by_stamp(
    evaluate_command, person_position, tmp_path
):
    builder = create_builder_with_side_frame()
    for index, positions in enumerate([[person_position], [person_position, (7, 2)], []]):
        boxes = [
            {
                "results": [{"hypothesis": {"class_id": "person", "score": 1.0}}],
                "bbox": {"center": {"position": dict(zip("xyz", to_side_frame(*position), strict=True))}},
            }
            for position in positions
        ]
        header = build_header_fields(get_stamp_ns(index) + 20_000_000, "side")
        builder.add_message(
            "/truth", get_stamp_ns(index + 2), DETECTIONS, {"header": header, "detections": boxes}
        )
    bag = builder.save(tmp_path / "bag")
    assert (
        "Nothing in /truth lies within 0.01 s"
        in evaluate_command(bag, "--labels", "truth", "--max-gap", 0.01)[0]
    )
    assert get_match_counts(evaluate_command(bag, "--labels", "truth")[1]) == (2, 1, 1)


def test_grid_topic_provides_objects_and_cell_states(evaluate_command, person_position, tmp_path):
    cells = np.zeros((220, 120), np.int8)  # 5 cm, from (-3, 0) in `side`
    for position in (person_position, (5, 1)):
        x, y, _ = to_side_frame(*position)
        row, column = int(y / 0.05), int((x + 3) / 0.05)
        cells[row - 5 : row + 6, column - 5 : column + 6] = 100
    info = {"resolution": 0.05, "width": 120, "height": 220, "origin": {"position": {"x": -3.0}}}
    grid = {"header": build_header_fields(START_NS, "side"), "info": info, "data": cells}
    bag = (
        create_builder_with_side_frame()
        .add_message("/map", START_NS, OCCUPANCY_GRID, grid)
        .save(tmp_path / "bag")
    )
    report = evaluate_command(bag, "--labels", "/map")[1]
    assert get_match_counts(report) == (1, 1, 0)
    assert 0.3 < report["bags"][0]["figures"]["occupancy_iou"] < 0.55


def test_lidar_obstacle_in_depth_free_space_counts_as_false_free(evaluate_command, person_position, tmp_path):
    floor = [(x, 1.05, 0) for x in (3.05, 3.15, 3.25, 3.35)]
    points = [
        to_side_frame(*point)
        for point in [*floor, (3.55, 1.05, 0.5), (*person_position, 1), (3.75, 1.05, 2.5)]
    ]
    builder = create_builder_with_side_frame().add_floor_depth("/a/depth/image_raw", "a_optical")
    builder.messages.append(("/scan", get_stamp_ns(1), make_point_cloud(points, get_stamp_ns(1), "side")))
    bag = builder.save(tmp_path / "bag")
    status, report = evaluate_command(bag, "--lidar", "/scan", "--max", "false_free_rate=0.5%")
    cells = report["bags"][0]["lidar"]["occupancy"]
    assert (status, cells["occupied_cells"], cells["false_free_rate"], cells["free_recall"]) == (3, 2, 0.5, 1)
    metrics = evaluate_command(bag, "--lidar", "/scan", "--no-depth")[1]["bags"][0]["figures"]
    assert (metrics["false_free_rate"], metrics["free_recall"], metrics["occupancy_iou"]) == (0, 0, 0.5)


def test_ground_truth_depth_is_input_only_with_depth_option(evaluate_command, tmp_path):
    bag = (
        BagBuilder(2)
        .add_camera("a")
        .add_floor_depth("/a/depth/image_raw", "a_optical")
        .save(tmp_path / "bag")
    )
    [bag_report] = evaluate_command(bag, "--true-depth", "/a/depth/image_raw")[1]["bags"]
    cells = bag_report["lidar"]["occupancy"]
    assert bag_report["cameras"]["a"]["depth_topic"] is None
    assert (cells["occupied_cells"], cells["free_recall"]) == (0, 0)
    assert cells["free_cells"] > 500
    [bag_report] = evaluate_command(bag, "--true-depth", "/a/depth/image_raw", "--depth")[1]["bags"]
    assert bag_report["figures"]["free_recall"] > 0.85


def test_dense_network_is_default_reference(evaluate_command, bag, device):
    [bag_report] = evaluate_command(bag, "--device", device, dense=False)[1]["bags"]
    assert (bag_report["agreement"]["objects"]["labels"], bag_report["figures"]["agreement"]) == (4, 1)
    assert bag_report["figures"]["agreement_iou"] > 0.8
    assert "moda" not in bag_report["figures"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--min", "mota=0.9"], "Did you mean 'moda'"),
        (["--min", "moda"], "--min moda=0.9"),
        (["--max", "false_free_rate=5"], "0.05 or 5%"),
        (["--min", "moda=0.9"], "without --labels"),
        (["--min", "agreement=0.9"], "Drop --dense"),
        (["--labels", "absent.csv"], "absent.csv cannot be read"),
        (["--labels", "/absent"], "no such file"),
        (["--labels", "a.csv", "--labels", "b.csv"], "2 --labels for 1"),
        (["--lidar", "/a/camera_info"], "no PointCloud2"),
        (["--lidar", "/a/image_raw"], "depth encoding 'bgr8'"),
        (["--match-distance", "nan"], "above 0"),
    ],
)
def test_invalid_option_is_reported_and_writes_no_output(evaluate_command, bag, options, cause):
    status, report = evaluate_command(bag, *options)
    assert cause in status
    assert report is None


def test_lift_splat_model_is_evaluated(bag, tmp_path):
    model = write_tiny_lift_splat(tmp_path / "model.safetensors")
    options = ["--model", model, "--threshold-scale", 0, "--min-score", 0.05, "--min", "agreement=0.95"]
    assert run_cli("evaluate", bag, "--out", tmp_path / "out", *options) == 0


@pytest.mark.parametrize(
    ("offsets_ms", "expected", "warning"),
    [
        ({"other": [0], "person": [2]}, (2, 2, 0), ""),
        ({"other": [-1, 1], "person": [-3, 3]}, (2, 2, 0), "merged as duplicates"),
        ({"other": [0], "person": [20]}, (0, 2, 2), "give a frame's labels one stamp"),
    ],
)
def test_labels_in_one_burst_are_merged_into_one_frame(
    evaluate_command, bag, person_position, tmp_path, offsets_ms, expected, warning
):
    rows = [
        f"{get_stamp_ns(index) + offset * 10**6},person,{x},{y}"
        for index in (1, 2)
        for name, (x, y) in {"person": person_position, "other": (7, 2)}.items()
        for offset in offsets_ms[name]
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["stamp_ns,class,x,y", *rows]))
    _, report = evaluate_command(bag, "--labels", tmp_path / "labels.csv")
    assert get_match_counts(report) == expected
    assert [warning in message for message in report["bags"][0]["warnings"]] == [True] * bool(warning)


def test_labels_in_centimetres_cause_error_or_warning(evaluate_command, bag, tmp_path):
    labels, centimetre_csv = tmp_path / "labels.csv", "frame,class,x,y\n0,person,241,-35\n1,person,402,110\n"
    labels.write_text(centimetre_csv)
    assert "2 of the 2 labels" in evaluate_command(bag, "--labels", labels)[0]
    labels.write_text(centimetre_csv + "2,person,3,1\n")
    [warning] = evaluate_command(bag, "--labels", labels)[1]["bags"][0]["warnings"]
    assert "2 of the 3 labels" in warning


def test_skipped_work_plot_and_metric_cover_same_frame_sets(evaluate_command, bag):
    with patch("delta_tools.evaluation.plots._draw_speed_plots", return_value={}) as draw_speed_plots:
        [bag_report] = evaluate_command(bag, dense=False)[1]["bags"]
    work = draw_speed_plots.call_args.args[1].get_points()[1]["work"]
    assert len(work) == bag_report["frame_sets"]
    assert 1 - work.mean() == pytest.approx(bag_report["figures"]["work_skipped"], abs=1e-3)
