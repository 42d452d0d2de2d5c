import struct
import threading
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from delta_perception.cameras import CorruptImageError, Rig, decode_depth, decode_image
from delta_perception.errors import InputError
from delta_perception.settings import BackboneSettings
from delta_perception.sync import pending_image
from delta_perception.sync.sensor_input import TF_STATIC_STREAM, StreamKey, StreamKind
from delta_perception.sync.synchronizer import FrameSetSynchronizer
from test.delta_perception.sync.test_synchronizer import (
    FRONT,
    FRONT_COLOUR,
    MOUNT_TRANSFORMS,
    create_synchronizer,
    make_translation,
)
from test.support.messages import make_compressed_message, make_header, make_image_message, make_tf_message
from test.support.scenes import INTRINSICS, SECOND_NS, make_camera

RNG = np.random.default_rng(0)
MILLIMETRES = (RNG.integers(300, 9000, (24, 32)) * (RNG.random((24, 32)) < 0.7)).astype(np.uint16)
METRES = (MILLIMETRES / 1000).astype(np.float32)
SCALE, OFFSET = 10100.0, 1 - 1010.0  # image_transport's defaults
INVERSE_DEPTH = np.where(METRES > 0, SCALE / np.maximum(METRES, 0.1) + OFFSET, 0).astype(np.uint16)
HEADER = struct.pack("<iff", 0, SCALE, OFFSET)
COLOUR = np.zeros((48, 64), np.uint8)
FRONT_WITH_DEPTH = replace(FRONT, depth_topic="/front/depth")
FRONT_DEPTH = StreamKey("front", StreamKind.DEPTH)
A_COLOUR, B_COLOUR = StreamKey("a", StreamKind.COLOUR), StreamKey("b", StreamKind.COLOUR)
MS = SECOND_NS // 1000


def encode_png(values):
    return cv2.imencode(".png", values)[1].tobytes()


def encode_rvl(values):
    flat, numbers, position, previous = values.ravel().tolist(), [], 0, 0
    while position < len(flat):
        run_start = next((index for index in range(position, len(flat)) if flat[index]), len(flat))
        run_end = next((index for index in range(run_start, len(flat)) if not flat[index]), len(flat))
        numbers += [run_start - position, run_end - run_start]
        for value in flat[run_start:run_end]:
            numbers.append(2 * abs(value - previous) - (value < previous))
            previous = value
        position = run_end
    octals = (f"{number:o}"[::-1] for number in numbers)
    nibbles = "".join(
        f"{int(digit) + 8:x}" if remaining_digits else digit
        for octal in octals
        for digit, remaining_digits in zip(octal, range(len(octal))[::-1], strict=True)
    )
    words = [
        int(nibbles[position : position + 8].ljust(8, "0"), 16) for position in range(0, len(nibbles), 8)
    ]
    return struct.pack(f"<II{len(words)}I", *values.shape[::-1], *words)


@pytest.mark.parametrize(
    "message",
    [
        make_image_message(MILLIMETRES, "16UC1", padding=3),
        make_image_message(MILLIMETRES.astype(">u2"), "mono16"),
        make_image_message(METRES, "32FC1", padding=6),
        make_image_message(METRES.astype(">f4"), "32FC1"),
        make_compressed_message(encode_png(MILLIMETRES), "16UC1; png compressed "),
        make_compressed_message(HEADER + encode_png(MILLIMETRES), "16UC1; compressedDepth"),
        make_compressed_message(HEADER + encode_png(INVERSE_DEPTH), "32FC1; compressedDepth png"),
        make_compressed_message(HEADER + encode_rvl(MILLIMETRES), "16UC1; compressedDepth rvl"),
        make_compressed_message(HEADER + encode_rvl(INVERSE_DEPTH), "32FC1; compressedDepth rvl"),
    ],
)
def test_every_depth_format_decodes_to_the_same_metres(message):
    np.testing.assert_allclose(decode_depth_metres(message), METRES, atol=0.01)


def decode_depth_metres(message):
    depth = pending_image.read_depth(message, None)
    return depth.values * depth.metres_per_unit


def test_swapped_colour_and_depth_topics_are_rejected():
    with pytest.raises(InputError, match="'mono8'"):
        decode_depth(make_image_message(COLOUR, "mono8"))
    with pytest.raises(InputError, match="16-bit depth"):
        decode_depth(make_compressed_message(cv2.imencode(".jpg", COLOUR)[1], "jpeg"))
    with pytest.raises(InputError, match="depth_topic"):
        decode_image(make_compressed_message(HEADER + encode_png(MILLIMETRES), "16UC1; compressedDepth"))


@given(st.integers(0, 1000), st.sampled_from(["png", "rvl"]))
def test_truncated_depth_raises_corrupt_image_error(length, codec):
    data = HEADER + {"png": encode_png, "rvl": encode_rvl}[codec](MILLIMETRES)
    with pytest.raises(CorruptImageError):
        decode_depth(make_compressed_message(data[:length], f"32FC1; compressedDepth {codec}"))


def send_image(synchronizer, stream_kind, time_ms, values=MILLIMETRES, **fields):
    if stream_kind == "colour":
        return synchronizer.add_message(
            FRONT_COLOUR, make_image_message(COLOUR, "mono8", stamp_ns=SECOND_NS + time_ms * MS), time_ms * MS
        )
    return synchronizer.add_message(
        FRONT_DEPTH,
        make_image_message(values, "16UC1", stamp_ns=SECOND_NS + time_ms * MS, **fields),
        time_ms * MS,
    )


@pytest.mark.parametrize(("first", "second"), [("colour", "depth"), ("depth", "colour")])
def test_frame_set_waits_for_the_matching_depth_image(first, second):
    synchronizer = create_synchronizer(*MOUNT_TRANSFORMS, rig_camera=FRONT_WITH_DEPTH)
    for time_ms in range(0, 200, 33):
        assert send_image(synchronizer, first, time_ms, MILLIMETRES + time_ms) == []
        [message_set] = send_image(synchronizer, second, time_ms + 2, MILLIMETRES + time_ms)
        assert (
            synchronizer.decode_messages(message_set)[0].frames["front"].depth.values == MILLIMETRES + time_ms
        ).all()
    assert (synchronizer.warnings, synchronizer.drop_counts) == ({}, {})


def test_unsynchronized_depth_is_discarded_and_reported():
    synchronizer, message_sets = create_synchronizer(*MOUNT_TRANSFORMS, rig_camera=FRONT_WITH_DEPTH), []
    for time_ms in range(0, 2000, 200):
        message_sets += send_image(synchronizer, "colour", time_ms) + send_image(
            synchronizer, "depth", time_ms + 90
        )
    assert [
        synchronizer.decode_messages(message_set)[0].frames["front"].depth for message_set in message_sets
    ] == [None] * 10
    assert "/front/depth" in synchronizer.warnings["front"]


@pytest.mark.parametrize(
    ("values", "frame", "cause"),
    [(MILLIMETRES[:18], "optical", "different aspect ratio"), (MILLIMETRES, "infrared", "'infrared'")],
)
def test_unaligned_depth_is_rejected_and_the_colour_image_is_kept(values, frame, cause):
    synchronizer = create_synchronizer(*MOUNT_TRANSFORMS, rig_camera=FRONT_WITH_DEPTH)
    synchronizer.add_message(
        TF_STATIC_STREAM, make_tf_message(("optical", "infrared", make_translation(x=0.015))), 0
    )
    [message_set] = send_image(synchronizer, "depth", 0, values, frame=frame) + send_image(
        synchronizer, "colour", 0
    )
    frame_set, errors = synchronizer.decode_messages(message_set)
    assert frame_set.frames["front"].depth is None
    assert cause in str(errors["front"])
    assert "aligned" in str(errors["front"])


def make_calibrated_rig(names):
    pose = make_camera().ground_from_camera
    return Rig(
        tuple(replace(FRONT, name=name, intrinsics=INTRINSICS, ground_from_camera=pose) for name in names)
    )


def test_upload_starts_before_the_frame_set_is_complete():
    uploads = []

    def upload(pixels):
        uploads.append(pending_image.THREAD_POOL.submit(pixels.sum))
        return uploads[-1]

    synchronizer = FrameSetSynchronizer(make_calibrated_rig("ab"), BackboneSettings(), upload)
    assert synchronizer.add_message(A_COLOUR, make_image_message(COLOUR + 1, "mono8"), 0) == []
    assert len(uploads) == 1
    [message_set] = synchronizer.add_message(B_COLOUR, make_image_message(COLOUR, "mono8"), 0)
    assert [
        frame.device_pixels for frame in synchronizer.decode_messages(message_set)[0].frames.values()
    ] == [
        COLOUR.size,
        0,
    ]


def test_compressed_images_are_decoded_concurrently(monkeypatch):
    barrier = threading.Barrier(2, timeout=300)
    monkeypatch.setattr(
        pending_image, "decode_image", lambda message: (barrier.wait(), decode_image(message))[1]
    )
    synchronizer, jpeg = (
        FrameSetSynchronizer(make_calibrated_rig("ab"), BackboneSettings()),
        cv2.imencode(".jpg", COLOUR)[1],
    )
    message = replace(make_compressed_message(jpeg, "jpeg"), header=make_header())
    [message_set] = synchronizer.add_message(A_COLOUR, message, 0) + synchronizer.add_message(
        B_COLOUR, message, 0
    )
    assert list(synchronizer.decode_messages(message_set)[0].frames) == ["a", "b"]
