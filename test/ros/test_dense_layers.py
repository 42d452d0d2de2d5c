"""Dense layers over a link that loses, repeats and reorders messages."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures, CameraHealth, DenseLayer, Frustum
from delta_perception.ros.dense_layers import KEY_FRAME_PERIOD_NS
from delta_perception.ros.features_message import FeaturesReader, FeaturesWriter
from test.ros.test_features_message import CAMERA, get_serialized_size, round_trip_message

FRUSTUM = Frustum("pinhole", 16, 44, 59, 0.0, 16.0, 0.0, 16.0, 1.0, 1.0)
PERIOD_NS = 33_333_333


def generate_frames(frame_count, device="cpu", seed=0, first_ns=PERIOD_NS):
    """Yield (features, message fields) for `frame_count` frames, in each of which 3% of the pixels change."""
    writer, random = FeaturesWriter(), torch.Generator().manual_seed(seed)
    depth, context = torch.zeros(59, 16, 44).half(), torch.zeros(16, 44, 8).half()
    for index in range(frame_count):
        changed = torch.rand(16, 44, generator=random) < (0.03 if index else 1)
        depth = torch.where(changed, torch.rand(depth.shape, generator=random).half(), depth)
        context = torch.where(changed[..., None], torch.rand(context.shape, generator=random).half(), context)
        layer = DenseLayer("learned", FRUSTUM, *(tensor.to(device) for tensor in (depth, context, changed)))
        stamp_ns = first_ns + index * PERIOD_NS
        sent = CameraFeatures(
            CAMERA, stamp_ns, index + 1, "abc", ("car",), CameraHealth.OK, layer, "a", stamp_ns, 1
        )
        yield sent, writer.encode_features(sent, 0.1)


def verify_decoded_layer(reader, sent, message):
    """Return whether `message` could be decoded, and assert that the result equals `sent`."""
    if (actual := round_trip_message(message, reader)) is None:
        return False
    (layer,), (expected_layer,) = actual.layers, sent.layers
    assert torch.equal(layer.depth, expected_layer.depth.cpu())
    assert torch.equal(layer.context, expected_layer.context.cpu())
    assert layer.changed is None or (layer.changed >= expected_layer.changed.cpu()).all()
    return True


def test_a_lost_message_loses_only_its_own_frame_and_delta_messages_are_small(device):
    reader, random, frames = FeaturesReader(), np.random.default_rng(0), list(generate_frames(300, device))
    decoded_count = sum(verify_decoded_layer(reader, *frame) for frame in frames if random.random() >= 0.1)
    assert decoded_count >= 0.85 * len(frames)
    assert np.mean([get_serialized_size(message) for _, message in frames]) < 0.2 * get_serialized_size(
        frames[0][1]
    )


def test_reordered_messages_never_decode_to_a_wrong_layer():
    reader, random, frames = FeaturesReader(), np.random.default_rng(0), list(generate_frames(100))
    order = np.clip(np.repeat(np.arange(100), 2) + random.integers(-6, 7, 200), 0, 99)
    assert sum(verify_decoded_layer(reader, *frames[index]) for index in order) > 20


def test_a_late_subscriber_waits_only_for_the_next_key_frame():
    reader = FeaturesReader()
    is_decoded = [verify_decoded_layer(reader, *frame) for frame in list(generate_frames(60))[1:]]
    assert 0 < is_decoded.index(True) <= KEY_FRAME_PERIOD_NS // PERIOD_NS
    assert all(is_decoded[is_decoded.index(True) :])


def test_deltas_of_a_restarted_sender_are_not_applied_to_an_earlier_frame():
    reader = FeaturesReader()
    assert verify_decoded_layer(reader, *next(generate_frames(1)))
    _, delta_frame = generate_frames(2, seed=1, first_ns=10**9)
    assert not verify_decoded_layer(reader, *delta_frame)


@pytest.mark.parametrize("change", [{"camera": replace(CAMERA, fx=80.0)}, {"sequence": 3}, {"stamp_ns": 1}])
def test_a_non_consecutive_frame_is_sent_as_a_key_frame(change):
    writer, (first, _), (second, _) = FeaturesWriter(), *generate_frames(2)
    writer.encode_features(first, 1.0)
    second = replace(second, **change)
    assert verify_decoded_layer(FeaturesReader(), second, writer.encode_features(second, 1.0))


def test_a_key_frame_omits_pixels_with_zero_context():
    sent, full_message = next(generate_frames(1))
    sent.model_layer.context[1:] = 0
    message = FeaturesWriter().encode_features(sent, 1.0)
    (layer,) = round_trip_message(message).layers
    assert get_serialized_size(message) < get_serialized_size(full_message) / 10
    assert torch.equal(layer.context, sent.model_layer.context)
    assert torch.equal(layer.depth[:, 0], sent.model_layer.depth[:, 0])


def test_an_oversized_frustum_is_rejected():
    _, message = next(generate_frames(1))
    message["layers"][0]["frustum"] = vars(replace(FRUSTUM, rows=2**20, columns=2**20))
    with pytest.raises(InputError, match="over the limit"):
        round_trip_message(message)
