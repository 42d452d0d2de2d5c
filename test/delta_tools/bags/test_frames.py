import threading
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from delta_perception.cameras import Rig
from delta_perception.errors import InputError
from delta_perception.interfaces import build_header_fields
from delta_perception.settings import BackboneSettings
from delta_perception.sync.sensor_input import COMPRESSED_IMAGE
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from test.support.bags import BagBuilder, K, get_stamp_ns, make_image


@pytest.fixture
def reader_factory(tmp_path):
    bags = []

    def open_reader(builder, **settings):
        bags.append(bag := Bag(builder.save(tmp_path / "bag")))
        reader = FrameSetReader(bag, find_cameras(bag), BackboneSettings(**settings))
        reader.read_initial_cameras()
        return reader

    yield open_reader
    for bag in bags:
        bag.close()


def make_builder_without_tf(frame_count=4):
    return (
        BagBuilder(frame_count)
        .add_camera_info("/a/camera_info", "a")
        .add_images("/a/image_raw/compressed", "a")
    )


def test_frame_sets_contain_each_camera_image_in_order(reader_factory):
    reader = reader_factory(BagBuilder(40).add_camera("a").add_camera("b", "image_raw/compressed"))
    frame_sets = list(reader.read())
    assert [frame_set.stamp_ns for frame_set in frame_sets] == [get_stamp_ns(index) for index in range(40)]
    for index, frame_set in enumerate(frame_sets):
        for name in "ab":
            np.testing.assert_array_equal(frame_set.frames[name].to_rgb(), make_image(index)[..., ::-1])
    assert not reader.get_warnings()


def test_calibration_recorded_late_applies_from_the_first_image(reader_factory):
    builder = (
        BagBuilder()
        .add_images("/a/image_raw", "a")
        .add_camera_info("/a/camera_info", "a", time_ns=get_stamp_ns(3))
    )
    assert len(list(reader_factory(builder.add_transform("a", time_ns=get_stamp_ns(9))).read())) == 4


def test_frame_calibration_is_independent_of_read_ahead(reader_factory):
    builder = BagBuilder(30)
    for index in builder.frame_indices:
        builder.add_camera_info("/a/camera_info", "a", time_ns=get_stamp_ns(index), k=[80 + index, *K[1:]])
        builder.add_transform("a", topic="/tf", time_ns=get_stamp_ns(index) + 1, x=float(index))
    cameras = [
        frame_set.frames["a"].camera
        for frame_set in reader_factory(builder.add_images("/a/image_raw/compressed", "a")).read()
    ]
    assert [camera.intrinsics.fx - 80 for camera in cameras] == list(range(30))
    assert [camera.ground_from_camera[0][3] for camera in cameras] == pytest.approx(range(30), abs=1e-6)


def test_frames_before_the_first_transform_are_excluded_and_reported(reader_factory):
    reader = reader_factory(
        make_builder_without_tf(10).add_transform("a", topic="/tf", time_ns=get_stamp_ns(5))
    )
    used_count = len(list(reader.read()))
    assert 5 <= used_count < 10
    assert reader.get_summary()["a"]["frames_left_out"] == 10 - used_count
    assert "no transform" in reader.get_warnings()[0]


def test_tf_in_another_namespace_is_ignored(reader_factory):
    builder = (
        make_builder_without_tf()
        .add_transform("a", topic="/a/tf_static", x=1.0)
        .add_transform("a", topic="/b/tf_static", x=2.0)
    )
    assert {
        frame_set.frames["a"].camera.ground_from_camera[0][3] for frame_set in reader_factory(builder).read()
    } == {1.0}


def test_corrupt_frames_and_invalid_stamps_are_excluded_and_reported(reader_factory):
    topic = "/a/image_raw/compressed"
    builder = (
        make_builder_without_tf()
        .add_transform("a")
        .add_images(topic, "a", indices=[5], get_stamp=lambda _: 0)
    )
    corrupt_fields = {
        "header": build_header_fields(get_stamp_ns(4), "a"),
        "format": "jpeg",
        "data": [0xFF, 0xD8, 0, 0],
    }
    reader = reader_factory(builder.add_message(topic, get_stamp_ns(4), COMPRESSED_IMAGE, corrupt_fields))
    assert len(list(reader.read())) == 4
    assert reader.get_summary() == {
        "a": {"topic": topic, "frames": 4, "frames_left_out": 2, "depth_topic": None, "frames_with_depth": 0}
    }
    corrupt_warning, stamp_warning = reader.get_warnings()
    assert "corrupt" in corrupt_warning
    assert "stamps were zero" in stamp_warning


@pytest.mark.parametrize(
    ("builder", "cause"),
    [
        (
            BagBuilder().add_camera("b").add_transform("a").add_images("/a/image_raw", "a"),
            "no calibration.*/a/camera_info.*--camera",
        ),
        (
            BagBuilder()
            .add_transform("a")
            .add_images("/a/image", "a")
            .add_camera_info("/a/camera_info", "a", k=[0] * 9),
            "not calibrated",
        ),
        (make_builder_without_tf(), "no transform.*/tf_static"),
        (make_builder_without_tf().add_camera("b"), "Camera a: .*no transform"),
        (BagBuilder().add_camera("a").add_images("/a/image", "a_optical", encoding="yuv999"), "yuv999"),
        (
            BagBuilder()
            .add_transform("a")
            .add_camera_info("/camera_info", "a")
            .add_images("/image", "a", get_stamp=lambda _: 0),
            "no stamp",
        ),
    ],
)
def test_camera_without_usable_frames_is_rejected_before_reading(reader_factory, builder, cause):
    with pytest.raises(InputError, match=cause):
        reader_factory(builder)


def test_unknown_ground_frame_is_rejected(reader_factory):
    with pytest.raises(InputError, match="to 'floor'"):
        reader_factory(BagBuilder().add_camera("a"), frame="floor")


def test_closing_the_reader_early_stops_its_threads(reader_factory):
    initial_threads = set(threading.enumerate())
    frame_sets = reader_factory(BagBuilder(200).add_camera("a", "image_raw/compressed")).read()
    assert len(list(islice(frame_sets, 2))) == 2
    frame_sets.close()
    assert set(threading.enumerate()) <= initial_threads


def test_reader_subprocess_yields_the_same_frame_sets_and_starts_uploads(reader_factory):
    reader = reader_factory(BagBuilder(12).add_camera("a").add_camera("b", "image_raw/compressed"))
    in_process_sets, subprocess_sets = list(reader.read()), list(reader.read(upload=np.sum))
    assert [frame_set.stamp_ns for frame_set in subprocess_sets] == [
        frame_set.stamp_ns for frame_set in in_process_sets
    ]
    for expected, actual in zip(in_process_sets, subprocess_sets, strict=True):
        for name, frame in actual.frames.items():
            assert frame.camera == expected.frames[name].camera
            np.testing.assert_array_equal(frame.pixels, expected.frames[name].pixels)
            assert frame.pending_upload == frame.pixels.sum()


def test_a_shared_topic_is_routed_to_every_camera_that_reads_it(tmp_path):
    builder = (
        BagBuilder()
        .add_camera("a")
        .add_images("/a/image_color", "a_optical")
        .add_floor_depth("/a/depth", "a_optical")
    )
    with Bag(builder.save(tmp_path / "bag")) as bag:
        [camera] = find_cameras(bag, selected=["/a/image_raw"]).cameras
        rig = Rig((camera, replace(camera, name="b", image_topic="/a/image_color")))
        reader = FrameSetReader(bag, rig, BackboneSettings())
        assert len(list(reader.read())) == 4
    assert [summary["frames_with_depth"] for summary in reader.get_summary().values()] == [4, 4]
