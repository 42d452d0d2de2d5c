"""`delta-perception make-bag`, and the depth images of its bags in replay."""

import json
import shutil

import cv2
import numpy as np
import pytest

from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from delta_tools.bags.video_bag import FRAME_NUMBER_TOPIC, START_NS
from test.support.bags import HEIGHT, WIDTH, K, make_image
from test.support.command_line import run_cli

DEPTH = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH) * 5


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A directory with a rig file, a video for camera `left`, and images and depth for camera `right`."""
    monkeypatch.chdir(tmp_path)
    camera = {
        "width": WIDTH,
        "height": HEIGHT,
        "K": K,
        "position": [0, 0, 2],
        "roll_pitch_yaw_deg": [0, 20, 0],
    }
    (tmp_path / "rig.json").write_text(
        json.dumps({"cameras": [camera | {"name": name} for name in ("left", "right")]})
    )
    video = cv2.VideoWriter("left.avi", cv2.VideoWriter.fourcc(*"MJPG"), 25, (WIDTH, HEIGHT))
    for name in ("right", "ranges"):
        (tmp_path / name).mkdir()
    for index in range(4):
        video.write(make_image(index))
        cv2.imwrite(f"right/{8 + index}.png", make_image(index))
        cv2.imwrite(f"ranges/{8 + index}.png", DEPTH)
    video.release()
    return tmp_path


def run_make_bag(*arguments):
    return run_cli("make-bag", "--rig", "rig.json", "--out", "bag", *arguments)


def read_bag(working_directory):
    with Bag(working_directory / "bag") as bag:
        frame_sets = list(FrameSetReader(bag, find_cameras(bag), BackboneSettings()).read())
        return frame_sets, [
            message.parse_message().data for message in bag.read_messages([FRAME_NUMBER_TOPIC])
        ]


@pytest.mark.parametrize("sources", [["."], ["right", "left.avi"], ["left=left.avi", "right=right"]])
def test_sources_are_specified_by_camera_name_or_directory(working_directory, sources):
    assert run_make_bag(*sources, "--rate", 5, "--format", "png", "--start", 1, "--step", 2) == 0
    frame_sets, frame_numbers = read_bag(working_directory)
    assert [frame_set.stamp_ns - START_NS for frame_set in frame_sets] == [200_000_000, 600_000_000]
    assert (frame_numbers, set(frame_sets[1].frames)) == ([1, 3], {"left", "right"})
    np.testing.assert_array_equal(frame_sets[1].frames["right"].pixels, make_image(3))


@pytest.mark.parametrize("image_format", ["jpeg", "raw"])
def test_depth_is_stored_in_millimetres_at_the_video_frame_rate(working_directory, image_format):
    options = ["--camera", "left", "--depth", "ranges", "--depth-scale", 5000, "--format", image_format]
    assert run_make_bag("left.avi", *options) == 0
    frame_sets, _ = read_bag(working_directory)
    assert [frame_set.stamp_ns - START_NS for frame_set in frame_sets] == [
        index * 40_000_000 for index in range(4)
    ]
    for frame_set in frame_sets:
        np.testing.assert_array_equal(frame_set.frames["left"].depth.values, DEPTH // 5)


def test_numbered_option_takes_frame_numbers_from_file_names(working_directory):
    assert run_make_bag("right", "--camera", "right", "--numbered", "--max-frames", 3) == 0
    assert read_bag(working_directory)[1] == [8, 9, 10]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["left.avi"], "there are sources for left"),
        (["left.avi", "ranges"], "Cannot match ranges to a camera"),
        (["left.avi", "rigth=right"], "Did you mean 'right'"),
        (["left.avi", "right=absent"], "no video, image or directory at absent"),
        ([".", "left=right"], "are for camera left"),
        ([".", "--depth", "left=right"], "not a 16-bit image"),
        ([".", "--rate", "0"], "--rate is 0"),
    ],
)
def test_invalid_source_is_rejected_without_writing_a_bag(working_directory, arguments, cause):
    assert cause in run_make_bag(*arguments)
    assert not (working_directory / "bag").exists()


def test_duplicate_frame_number_is_rejected(working_directory):
    shutil.copy("right/8.png", "right/copy_8.png")
    assert "same frame number" in run_make_bag(".", "--numbered")


def test_start_beyond_the_last_frame_is_rejected(working_directory):
    assert "--start is 4, but left.avi has only 4 frames" in run_make_bag(".", "--start", 4)


def test_truncated_video_is_used_with_a_warning(working_directory, capsys):
    assert run_make_bag("left.avi", "--camera", "left") == 0
    assert "Warning" not in capsys.readouterr().err
    content = (working_directory / "left.avi").read_bytes()
    (working_directory / "left.avi").write_bytes(content[: content.rindex(b"\xff\xd8\xff") - 8])
    assert run_make_bag("left.avi", "--camera", "left", "--overwrite") == 0
    assert "left.avi ends after 3 of the 4 frames" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [b"", b"<html>Not found</html>", cv2.imencode(".jpg", make_image(0))[1].tobytes()[:-50]]
)
def test_corrupt_image_file_is_rejected(working_directory, content):
    (working_directory / "right" / "12.jpg").write_bytes(content)
    assert "12.jpg is not a complete JPEG" in run_make_bag(".")
    assert not (working_directory / "bag").exists()


@pytest.mark.parametrize("image_format", ["jpeg", "png", "raw"])
def test_image_size_may_differ_from_intrinsics_but_aspect_ratio_must_match(working_directory, image_format):
    cv2.imwrite("right/9.png", make_image(0)[::2, ::2])
    cv2.imwrite("right/10.png", make_image(0)[:, :HEIGHT])
    assert f"10.png is {HEIGHT}x{HEIGHT}, but the rig's camera right" in run_make_bag(
        ".", "--format", image_format
    )


def test_overwrite_rejects_a_directory_with_another_recording(working_directory):
    assert run_make_bag(".", "--out", "earlier") == 0
    bag = (working_directory / "earlier").rename("bag")
    original_files = {file: file.read_bytes() for file in bag.iterdir()}
    assert "contains the recording earlier.mcap" in run_make_bag(".", "--overwrite")
    assert {file: file.read_bytes() for file in bag.iterdir()} == original_files
