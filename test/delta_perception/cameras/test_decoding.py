import cv2
import numpy as np
import pytest

from delta_perception.cameras import CorruptImageError, Frame, decode_image
from delta_perception.errors import InputError
from test.support.encoded_images import make_compressed_messages, make_raw_messages
from test.support.messages import make_compressed_message, make_image_message

ROWS, COLUMNS = np.mgrid[:24, :40]
RGB = np.stack([200 - 2 * COLUMNS, 60 + 3 * ROWS, 30 + COLUMNS], -1).astype(np.uint8)
BGR, GREY = RGB[..., ::-1], RGB[..., 1]


def decode_rgb(message):
    return Frame(None, 0, *decode_image(message)).to_rgb().astype(int)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("name", make_raw_messages(RGB))
def test_every_raw_encoding_decodes_to_the_same_image(name, padding):
    expected = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)[..., None] if "mono" in name else RGB
    tolerance = ("16" in name) + (0 if name.startswith(("rgb", "bgr", "mono")) else 6)
    message = make_raw_messages(RGB, padding)[name]
    assert abs(decode_rgb(message) - expected).max() <= tolerance
    assert np.shares_memory(decode_image(message)[0], message.data)
    sample = Frame(None, 0, *decode_image(message)).pixel_sample.rgb
    assert abs(sample - expected[::2, ::2].astype(int)).max() <= tolerance


@pytest.mark.parametrize("image_format", make_compressed_messages(RGB))
def test_compressed_formats_decode_to_the_same_image(image_format):
    assert abs(decode_rgb(make_compressed_messages(RGB)[image_format]) - RGB).max() <= 8


def test_unsupported_encoding_is_rejected_with_its_name():
    with pytest.raises(InputError, match="32FC1"):
        decode_image(make_image_message(GREY.astype(np.float32), "32FC1"))
    with pytest.raises(InputError, match="h264"):
        decode_image(make_compressed_message(b"\0\0\0\1abcdefgh", "h264"))


def test_truncated_or_oversized_image_raises_corrupt_image_error():
    truncated, oversized = make_image_message(RGB, "rgb8"), make_image_message(RGB, "rgb8")
    truncated.data, oversized.height = truncated.data[:-1], 2**31
    jpeg, png = (cv2.imencode(suffix, BGR)[1].tobytes() for suffix in (".jpg", ".png"))
    for message in (
        truncated,
        oversized,
        make_compressed_message(jpeg[:-20], "jpeg"),
        make_compressed_message(png[:60], "png"),
        make_compressed_message(b"", "jpeg"),
        make_compressed_message(png[:16] + bytes([0, 0, 200, 0] * 2) + png[24:], "png"),
        make_image_message(np.zeros((4, 20_000), np.uint8), "mono8"),
    ):
        with pytest.raises(CorruptImageError):
            decode_image(message)
