import pytest

from delta_perception.cameras import Rig, RigCamera
from delta_perception.errors import InputError
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from test.support.bags import BagBuilder


@pytest.fixture
def topic_finder(tmp_path):
    def find_topics(builder, *rig_cameras, selected=()):
        with Bag(builder.save(tmp_path / "bag")) as bag:
            rig = find_cameras(bag, Rig(rig_cameras) if rig_cameras else None, selected=selected)
        return {camera.name: (camera.image_topic, camera.info_topic) for camera in rig.cameras}

    return find_topics


def make_two_camera_builder():
    return BagBuilder().add_camera("front").add_camera("rear", "image_raw/compressed")


FRONT = ("/front/image_raw", "/front/camera_info")
REAR = ("/rear/image_raw/compressed", "/rear/camera_info")


def test_raw_and_compressed_cameras_are_found(topic_finder):
    assert topic_finder(make_two_camera_builder()) == {"front": FRONT, "rear": REAR}


@pytest.mark.parametrize("variant", ["image_raw/compressed", "image_rect_color", "annotated"])
def test_image_topics_of_one_camera_are_deduplicated(topic_finder, variant):
    assert topic_finder(
        BagBuilder().add_camera("front").add_images(f"/front/{variant}", "front_optical")
    ) == {"front": FRONT}


def test_topic_with_the_most_frames_is_selected(topic_finder):
    builder = (
        BagBuilder()
        .add_camera("rear", "image_raw/compressed")
        .add_images("/rear/image_raw", "rear_optical", indices=[0])
    )
    assert topic_finder(builder) == {"rear": REAR}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("image", "16UC1"), ("image", "32FC1"), ("image", "mono16"), ("image/compressedDepth", "16UC1")],
)
def test_depth_images_are_not_cameras(topic_finder, name, encoding):
    builder = BagBuilder().add_camera("front").add_images(f"/depth/{name}", "depth", encoding=encoding)
    assert topic_finder(builder.add_camera_info("/depth/camera_info", "depth")) == {"front": FRONT}


@pytest.mark.parametrize("frame", ["", "front_optical"])
def test_debug_image_is_not_a_camera(topic_finder, frame):
    assert topic_finder(BagBuilder().add_camera("front").add_images("/detector/image", frame)) == {
        "front": FRONT
    }


def test_uncalibrated_camera_is_included(topic_finder):
    assert set(
        topic_finder(BagBuilder().add_camera("front").add_images("/rear/image_raw", "rear_optical"))
    ) == {
        "front",
        "rear",
    }


def test_camera_info_in_another_namespace_is_matched_by_frame_id(topic_finder):
    builder = (
        BagBuilder()
        .add_images("/left", "a")
        .add_images("/right", "b")
        .add_camera_info("/info_b", "/b")
        .add_camera_info("/info_a", "a")
    )
    assert topic_finder(builder) == {"left": ("/left", "/info_a"), "right": ("/right", "/info_b")}


def test_cameras_are_selected_by_name_or_topic(topic_finder):
    builder = (
        make_two_camera_builder().add_camera("side").add_images("/side/image_raw/compressed", "side_optical")
    )
    cameras = topic_finder(builder, selected=["front", "/side/image_raw/compressed"])
    assert cameras == {"front": FRONT, "side": ("/side/image_raw/compressed", "/side/camera_info")}


def test_unknown_camera_name_is_rejected_with_a_suggestion(topic_finder):
    with pytest.raises(InputError, match="Did you mean 'front'"):
        topic_finder(make_two_camera_builder(), selected=["frnt"])


@pytest.mark.parametrize(
    "camera",
    [
        RigCamera("rear"),
        RigCamera("back", image_topic="rear/image_raw"),
        RigCamera("back", image_topic="/rear/image_raw/compressed", info_topic="rear/camera_info"),
        RigCamera("back", optical_frame="rear_optical"),
    ],
)
def test_a_rig_camera_is_matched_by_name_topic_or_frame(topic_finder, camera):
    assert topic_finder(make_two_camera_builder(), camera) == {camera.name: REAR}


def test_single_camera_rig_matches_the_only_camera_in_the_bag(topic_finder):
    assert topic_finder(BagBuilder().add_camera("front"), RigCamera("webcam")) == {"webcam": FRONT}


def test_missing_rig_camera_error_lists_the_topics(topic_finder):
    with pytest.raises(InputError, match=r"Camera side .*/front/image_raw"):
        topic_finder(BagBuilder().add_camera("front"), RigCamera("front"), RigCamera("side"))


def test_two_rig_cameras_cannot_share_a_topic(topic_finder):
    with pytest.raises(InputError, match="both match /front/image_raw"):
        topic_finder(
            make_two_camera_builder(), RigCamera("front"), RigCamera("other", image_topic="/front/image_raw")
        )


def find_depth_topics(builder, directory, rig=None, **options):
    with Bag(builder.save(directory / "bag")) as bag:
        return {
            camera.name: camera.depth_topic for camera in find_cameras(bag, rig, **options).cameras
        }, bag.warnings


def test_depth_topic_is_matched_by_frame_id(tmp_path):
    builder = (
        BagBuilder()
        .add_camera("a")
        .add_camera("b")
        .add_floor_depth("/a/aligned_depth/image_raw", "a_optical")
    )
    builder.add_floor_depth("/a/depth/confidence", "a_optical").add_floor_depth(
        "/b/depth/image_raw", "b_depth_optical"
    )
    assert find_depth_topics(builder, tmp_path)[0] == {"a": "/a/aligned_depth/image_raw", "b": ""}


def test_unaligned_depth_is_excluded_with_a_warning(tmp_path):
    depth_topics, [warning] = find_depth_topics(
        BagBuilder().add_camera("a").add_floor_depth("/a/depth/image_raw", "other"), tmp_path
    )
    assert depth_topics == {"a": ""}
    assert "/a/depth/image_raw is not used" in warning


def test_missing_rig_depth_topic_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no depth images on /a/absent"):
        find_depth_topics(
            BagBuilder().add_camera("a"), tmp_path, Rig((RigCamera("a", depth_topic="/a/absent"),))
        )
