from dataclasses import replace

from bev_fusion.feature_sets import FeatureSetAssembler
from test.support.scenes import SECOND_NS, make_features, make_rectified_camera

BASE_FEATURES = make_features(make_rectified_camera(), [])
PERIOD_NS = SECOND_NS // 10


def send_features(assembler, name, frame_index, source="a", set_size=2):
    stamp_ns = SECOND_NS + frame_index * PERIOD_NS
    fields = {"stamp_ns": stamp_ns, "set_stamp_ns": stamp_ns, "source": source, "set_size": set_size}
    return get_camera_names(
        assembler.add_features(
            replace(BASE_FEATURES, camera=replace(BASE_FEATURES.camera, name=name), **fields), stamp_ns
        )
    )


def get_camera_names(frame_sets):
    return ["".join(camera_features.camera.name for camera_features in features) for features in frame_sets]


def test_set_is_emitted_on_its_last_message_from_the_first_frame():
    assembler = FeatureSetAssembler()
    assert [send_features(assembler, name, 0) for name in "aab"] == [[], [], ["ab"]]


def test_lost_message_does_not_drop_the_rest_of_its_set():
    assembler = FeatureSetAssembler()
    assert [
        send_features(assembler, name, frame_index)
        for name, frame_index in (("a", 0), ("a", 1), ("b", 1), ("b", 2))
    ] == [
        [],
        ["a"],
        ["ab"],
        [],
    ]
    assert get_camera_names(assembler.poll_sets(5 * SECOND_NS)) == ["b"]


def test_the_first_set_after_a_clock_jump_is_marked():
    assembler, marked_stamps_ns = FeatureSetAssembler(), []
    for index, frame_index in enumerate([*range(200, 205), *range(5)]):
        stamp_ns = SECOND_NS + frame_index * PERIOD_NS
        features = replace(BASE_FEATURES, stamp_ns=stamp_ns, set_stamp_ns=stamp_ns)
        for [received] in assembler.add_features(features, index * PERIOD_NS):
            marked_stamps_ns += [received.stamp_ns] * received.after_jump
    assert len(marked_stamps_ns) == 1
    assert marked_stamps_ns[0] <= SECOND_NS + PERIOD_NS


def test_features_of_two_backbones_are_merged_into_one_set():
    assembler = FeatureSetAssembler()
    frame_sets = [
        send_features(assembler, "a", frame_index)
        + send_features(assembler, "c", frame_index, "c", 1)
        + send_features(assembler, "b", frame_index)
        for frame_index in range(4)
    ]
    assert [sorted(camera_names) for [camera_names] in frame_sets[2:]] == [["a", "b", "c"]] * 2
