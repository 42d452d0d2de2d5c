import cv2
import numpy as np
import pytest

from delta_perception.cameras import Intrinsics, Rig, RigCamera, load_rig
from delta_perception.cameras.camera import to_pose
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import build_pose
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from delta_tools.bags.video_bag import START_NS, make_bag
from delta_tools.bags.video_sources import read_image_directory, read_video
from test.support.bags import CAMERA_ROTATION, HEIGHT, WIDTH, make_image
from test.support.recordings import make_recording

POSE = to_pose(build_pose((1, 2, 3), list(CAMERA_ROTATION.values())))
RIG = Rig((RigCamera("door", intrinsics=Intrinsics(WIDTH, HEIGHT, 80, 81, 47, 31), ground_from_camera=POSE),))


def read_frame_sets(path):
    with Bag(path) as bag:
        return list(FrameSetReader(bag, find_cameras(bag), BackboneSettings()).read())


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "images").mkdir()
    for frame_number in (2, 9, 10):
        cv2.imwrite(str(tmp_path / "images" / f"cam1_{frame_number}.png"), make_image(frame_number))
    return tmp_path / "images"


@pytest.mark.parametrize(("image_format", "mean_error"), [("raw", 0), ("png", 0), ("jpeg", 4)])
def test_image_directory_round_trip_preserves_pixels_and_stamps(
    image_directory, tmp_path, image_format, mean_error
):
    sources = {"door": read_image_directory(image_directory, 10, numbered=True)}
    make_bag(tmp_path / "bag", RIG, sources, image_format=image_format)
    for frame_number, frame_set in zip((2, 9, 10), read_frame_sets(tmp_path / "bag"), strict=True):
        assert frame_set.stamp_ns == START_NS + frame_number * 10**8
        assert cv2.absdiff(frame_set.frames["door"].pixels, make_image(frame_number)).mean() <= mean_error


@pytest.mark.parametrize("scene", ["terrace", "plaza", "lab"])
def test_recording_bag_preserves_stamps_and_calibration(data_directory, tmp_path, scene):
    recording = make_recording(data_directory, scene, tmp_path / "bag", start=8, count=2, step=3)
    frame_sets = read_frame_sets(recording.bag)
    assert [frame_set.stamp_ns for frame_set in frame_sets] == recording.stamps_ns
    assert len(frame_sets) == 2
    for expected in load_rig(recording.rig_file).calibrated():
        camera = frame_sets[0].frames[expected.name].camera
        assert camera.intrinsics == expected.intrinsics
        np.testing.assert_allclose(camera.ground_from_camera, expected.ground_from_camera, atol=1e-6)


def test_brightness_scales_the_pixels(data_directory, tmp_path):
    means = []
    for brightness in (1, 0.1):
        recording = make_recording(
            data_directory, "plaza", tmp_path / str(brightness), count=1, brightness=brightness
        )
        means.append(read_frame_sets(recording.bag)[0].frames["view001"].pixels.mean())
    assert means[1] / means[0] == pytest.approx(0.1, abs=0.003)


def test_invalid_source_is_rejected_without_writing_a_bag(image_directory, tmp_path):
    (image_directory / "cam1_11.png").write_text("not an image")
    for sources, cause in [
        ({"door": read_image_directory(image_directory, 10)}, r"cam1_11\.png"),
        ({"door": read_image_directory(tmp_path, 10)}, "no JPEG or PNG"),
        ({"door": read_video(tmp_path / "absent.mp4")}, r"absent\.mp4"),
        ({"gate": read_image_directory(image_directory, 10)}, "door.*gate"),
        ({"door": []}, "no frames"),
    ]:
        with pytest.raises(InputError, match=cause):
            make_bag(tmp_path / "bag", RIG, sources)
        assert not (tmp_path / "bag").exists()
