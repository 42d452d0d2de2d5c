"""Occupancy metrics, timestamp matching, class mapping, limits and bounded-memory statistics."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN, Grid
from delta_perception.errors import InputError
from delta_tools.bags.geometry import parse_point_cloud
from delta_tools.evaluation.classes import match_classes
from delta_tools.evaluation.pairing import TimestampMatcher
from delta_tools.evaluation.summary_metrics import parse_limits
from delta_tools.evaluation.timeline import MAX_POINTS, TimeSeries
from delta_tools.metrics.occupancy import OccupancyMetrics, rasterize_points
from delta_tools.replay.statistics import DurationHistogram

GRID = Grid(0, 0, 1.0, columns=8, rows=1, z=-1.0)


def test_points_in_height_band_are_occupied_and_override_floor():
    heights = {0: [0, 0], 1: [0, 0, 1], 2: [1, 1.9], 3: [0, 0, 3, 3], 4: [0], 5: [-2, -2], 9: [1, 1]}
    points = np.array(
        [(x + 0.5, 0.5, z - 1) for x, cell_heights in heights.items() for z in cell_heights]
        + [(np.nan, 0, 0)]
    )
    states = rasterize_points(GRID, points, (0.1, 2.0), min_points=2)
    assert states[0].tolist() == [FREE, UNKNOWN, OCCUPIED, FREE, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN]


@pytest.mark.parametrize(("is_complete", "iou"), [(False, 1 / 4), (True, 1 / 5)])
def test_cells_are_scored_by_range_and_unknown_is_not_free(is_complete, iou):
    ground_truth = np.array([[OCCUPIED, FREE, OCCUPIED, OCCUPIED, FREE, UNKNOWN, FREE, OCCUPIED]], np.int8)
    predicted = np.array([[100, 0, 0, -1, 100, 100, -1, -1]], np.int8)
    result = SimpleNamespace(grid=GRID, occupancy=predicted, coverage=np.array([[1] * 7 + [0]]))
    metrics = OccupancyMetrics(is_complete=is_complete)
    errors = metrics.add_frame(result, ground_truth, ((0.0, 0.5),))
    summary = metrics.get_summary()
    assert np.flatnonzero(errors.wrongly_free).tolist() == [2]
    assert [summary[key] for key in ("occupancy_iou", "false_free_rate", "free_iou", "free_recall")] == (
        pytest.approx([iou, 1 / 3, 1 / 4, 1 / 3])
    )
    near_band, middle_band, _ = summary["by_range"]
    assert (
        near_band["to_m"],
        near_band["occupancy_iou"],
        middle_band["to_m"],
        middle_band["false_free_rate"],
    ) == (2, 1, 5, 0.5)


def test_point_cloud_parsing_respects_fields_padding_and_byte_order():
    rows = np.zeros(
        2, [("points", [("ring", "u1"), ("z", ">f4"), ("x", ">f8"), ("y", ">f4")], 2), ("pad", "u1", 3)]
    )
    rows["points"] = [[(7, 3, 1, 2), (7, 0, 0, 0)], [(7, np.nan, 1, 1), (7, 6, 4, 5)]]
    layout = {"z": (1, 7), "x": (5, 8), "y": (13, 7)}
    fields = [
        SimpleNamespace(name=name, offset=offset, datatype=datatype)
        for name, (offset, datatype) in layout.items()
    ]
    cloud = SimpleNamespace(
        fields=fields, height=2, width=2, point_step=17, row_step=37, is_bigendian=True, data=rows.tobytes()
    )
    assert parse_point_cloud(cloud).tolist() == [[1, 2, 3], [4, 5, 6]]
    cloud.height = 3
    with pytest.raises(InputError, match="do not fit"):
        parse_point_cloud(cloud)


sorted_stamps = st.lists(st.integers(0, 200), min_size=1, max_size=15, unique=True).map(sorted)


@given(sorted_stamps, sorted_stamps)
def test_frame_is_matched_to_nearest_of_its_assigned_items(frames, items):
    matcher = TimestampMatcher(((time, time) for time in items), 10)
    for frame, next_frame in zip(frames, [*frames[1:], None], strict=True):
        assigned_items = [item for item in items if min(frames, key=lambda stamp: abs(stamp - item)) == frame]
        candidates = [item for item in assigned_items if abs(item - frame) <= 10]
        assert matcher.pop_nearest(frame, next_frame) == min(
            candidates, key=lambda item: abs(item - frame), default=None
        )


def test_classes_match_after_normalization_and_mapping():
    label_classes = ["Pedestrian", "potted_plant", "van", "barrier"]
    assert match_classes(label_classes, ["person", "potted plant", "car"], {"VAN": "car"}) == {
        "Pedestrian": "person",
        "potted_plant": "potted plant",
        "van": "car",
    }
    with pytest.raises(InputError, match=r"none of the labelled classes \(1\).*--rename"):
        match_classes(["1"], ["person"], {})


def test_limit_is_inclusive_and_fails_on_undefined_metric():
    [min_limit], [max_limit] = parse_limits("min", ["MODA = 90%"]), parse_limits("max", ["moda=0.9"])
    assert [min_limit.check_metrics({"moda": value})["passed"] for value in (0.89, 0.9, None)] == [
        False,
        True,
        False,
    ]
    assert [max_limit.check_metrics({"moda": value})["passed"] for value in (0.91, 0.9, None)] == [
        False,
        True,
        False,
    ]


def test_percentiles_are_within_half_percent_and_exclude_warm_up():
    seconds = np.random.default_rng(0).lognormal(-5, 0.5, 5000)
    durations = DurationHistogram()
    for duration_s in (60, *seconds):
        durations.add_duration(duration_s)
    expected = [seconds.mean(), *np.percentile(seconds, [50, 90, 99, 100])]
    assert list(durations.get_summary_ms().values()) == pytest.approx(1e3 * np.array(expected), rel=0.005)


def test_long_time_series_is_downsampled_to_bin_means():
    timeline = TimeSeries()
    for index in range(5000):
        timeline.add_sample(index, {"twice": 2 * index})
    seconds, values = timeline.get_points()
    assert MAX_POINTS / 2 <= len(seconds) <= MAX_POINTS
    assert (seconds[0], seconds[-1]) == (7.5, 4995.5)
    np.testing.assert_allclose(values["twice"], 2 * seconds)
