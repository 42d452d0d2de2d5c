"""Compares decoding with cv_bridge, the reference for every encoding that it supports."""

import cv2
import numpy as np
import pytest

from delta_perception.cameras import Frame, decode_depth, decode_image
from test.support.encoded_images import make_compressed_messages, make_raw_messages
from test.support.messages import make_image_message

if int(cv2.__version__.partition(".")[0]) > 4:
    pytest.skip("cv_bridge needs OpenCV 4", allow_module_level=True)
cv_bridge = pytest.importorskip("cv_bridge", exc_type=ImportError)
BRIDGE = cv_bridge.CvBridge()

RGB = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8), (40, 24))


def decode_rgb(message):
    return Frame(None, 0, *decode_image(message)).to_rgb().astype(int)


@pytest.mark.parametrize("padding", [0, 24])
@pytest.mark.parametrize("name", make_raw_messages(RGB))
def test_raw_image_decoding_matches_cv_bridge(name, padding):
    message = make_raw_messages(RGB, padding)[name]
    unpadded = make_raw_messages(RGB)[name]  # cv_bridge's Python code ignores `step`
    try:
        expected = BRIDGE.imgmsg_to_cv2(unpadded, "rgb8")
    except cv_bridge.CvBridgeError as error:
        pytest.skip(f"cv_bridge cannot convert it: {error}")
    assert abs(decode_rgb(message) - expected).max() <= 1


@pytest.mark.parametrize("image_format", ["jpeg", "jpg", "png", "rgb8; jpeg compressed bgr8"])
def test_compressed_image_decoding_matches_cv_bridge(image_format):
    message = make_compressed_messages(RGB)[image_format]
    assert (decode_rgb(message) == BRIDGE.compressed_imgmsg_to_cv2(message, "rgb8")).all()


@pytest.mark.parametrize(("encoding", "dtype"), [("16UC1", "<u2"), ("16UC1", ">u2"), ("32FC1", "<f4")])
def test_depth_decoding_matches_cv_bridge(encoding, dtype):
    message = make_image_message((RGB[..., 0] * 37.0).astype(dtype), encoding)
    assert (decode_depth(message) == BRIDGE.imgmsg_to_cv2(message)).all()
