from dataclasses import replace

import numpy as np
import pytest

from delta_perception.cameras import Rig, RigCamera
from delta_perception.settings import BackboneSettings
from delta_perception.sync.sensor_input import (
    COMPRESSED_IMAGE,
    IMAGE,
    TF_STATIC_STREAM,
    TF_STREAM,
    DepthImageInput,
    StreamKey,
    StreamKind,
)
from delta_perception.sync.synchronizer import FrameSetSynchronizer
from test.support.messages import make_camera_info, make_image_message, make_tf_message
from test.support.scenes import INTRINSICS, SECOND_NS

FRONT = RigCamera("front", "/front/image_raw", depth_topic="/front/depth")
REAR = RigCamera("rear", "/rear/image_raw", intrinsics=INTRINSICS)
FRONT_COLOUR, FRONT_DEPTH = StreamKey("front", StreamKind.COLOUR), StreamKey("front", StreamKind.DEPTH)
PIXELS = np.zeros((48, 64), np.uint16)


def create_synchronizer(*cameras, **options):
    return FrameSetSynchronizer(Rig(cameras).resolve_topics(), BackboneSettings(), **options)


def test_inputs_list_every_topic_in_subscription_order():
    inputs = create_synchronizer(FRONT, REAR).inputs
    assert [(key, sensor_input.topic, sensor_input.is_required) for key, sensor_input in inputs.items()] == [
        (TF_STATIC_STREAM, "/tf_static", True),
        (TF_STREAM, "/tf", True),
        (("front", StreamKind.CAMERA_INFO), "/front/camera_info", True),
        (("front", StreamKind.DEPTH), "/front/depth", True),
        (("front", StreamKind.COLOUR), "/front/image_raw", True),
        (("rear", StreamKind.CAMERA_INFO), "/rear/camera_info", False),
        (("rear", StreamKind.COLOUR), "/rear/image_raw", True),
    ]


def test_transform_topics_replace_the_defaults():
    inputs = create_synchronizer(FRONT, transform_topics=["/robot/tf", "/robot/tf_static"]).inputs
    assert [key for key in inputs if key.sensor_name != "front"] == [
        ("/robot/tf", StreamKind.TRANSFORMS),
        ("/robot/tf_static", StreamKind.STATIC_TRANSFORMS),
    ]


@pytest.mark.parametrize(
    ("topic", "expected_types"),
    [
        ("/depth", (IMAGE, COMPRESSED_IMAGE)),
        ("/depth/compressed", (COMPRESSED_IMAGE, IMAGE)),
        ("/depth/compressedDepth", (COMPRESSED_IMAGE, IMAGE)),
    ],
)
def test_the_topic_suffix_selects_the_first_message_type(topic, expected_types):
    assert DepthImageInput(replace(FRONT, depth_topic=topic)).message_types == expected_types


def test_calibration_messages_do_not_release_an_overdue_frame_set():
    synchronizer, now_ns = create_synchronizer(FRONT), 60 * SECOND_NS
    assert synchronizer.add_message(FRONT_COLOUR, make_image_message(PIXELS, "mono16"), 0) == []
    assert synchronizer.add_message(TF_STREAM, make_tf_message(), now_ns) == []
    assert (
        synchronizer.add_message(
            StreamKey("front", StreamKind.CAMERA_INFO), make_camera_info(INTRINSICS), now_ns
        )
        == []
    )
    assert len(synchronizer.poll(now_ns)) == 1


def test_dropped_depth_images_are_not_attributed_to_the_colour_stream():
    synchronizer = create_synchronizer(FRONT)
    for now_ns in range(3):
        synchronizer.add_message(FRONT_DEPTH, make_image_message(PIXELS, "16UC1", stamp_ns=0), now_ns)
    assert (synchronizer.drop_counts, synchronizer.warnings) == ({}, {})


def test_reset_discards_unpaired_depth_images():
    synchronizer = create_synchronizer(FRONT)
    synchronizer.add_message(FRONT_DEPTH, make_image_message(PIXELS, "16UC1"), 0)
    synchronizer.reset()
    synchronizer.add_message(FRONT_COLOUR, make_image_message(PIXELS, "mono16"), 0)
    [message_set] = synchronizer.flush()
    assert message_set.frames["front"].depth is None
