from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from delta_perception.cameras import RectifiedCamera
from delta_perception.cameras.camera import to_pose
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures, CameraHealth, Frustum, SparseLayer
from delta_perception.geometry.odometry import Odometry
from delta_perception.interfaces import load_typestore, serialize_message
from delta_perception.ros.features_message import FEATURES_TYPE, FeaturesReader, FeaturesWriter

CAMERA = RectifiedCamera("front", 96, 64, 70.1, 70.2, 47.5, 31.5, to_pose(np.arange(16) / 7), "floor", -0.3)


def make_sparse_features(depth, device="cpu"):
    pixel_count, bin_count = depth.shape
    frustum = Frustum("fan", 4, 500, bin_count, 0.0, 1.0, -0.7, 0.003, 0.5, 0.2)
    pixels, context = (
        torch.arange(pixel_count, dtype=torch.int32) * 3,
        torch.arange(pixel_count * 5.0).reshape(pixel_count, 5),
    )
    layer = SparseLayer(
        "objects", frustum, *(tensor.to(device) for tensor in (pixels, torch.tensor(depth), context))
    )
    return CameraFeatures(
        CAMERA, 5 * 10**9 + 1, 7, "abc", ("person",), CameraHealth.FROZEN, layer, "a", 6 * 10**9, 2
    )


def encode_features_message(features, work_share):
    return FeaturesWriter().encode_features(features, work_share)


def get_serialized_size(message_fields):
    return len(serialize_message(FEATURES_TYPE, message_fields))


def round_trip_message(message_fields, reader=None):
    message = load_typestore().deserialize_cdr(
        serialize_message(FEATURES_TYPE, message_fields), FEATURES_TYPE
    )
    return (reader or FeaturesReader()).read(message)


def test_a_sparse_layer_that_would_be_read_as_dense_is_rejected():
    features = make_sparse_features(np.ones((2, 3), np.float32))
    frustum = replace(features.model_layer.frustum, projection="pinhole")
    features = replace(features, model_layer=replace(features.model_layer, frustum=frustum))
    with pytest.raises(InputError, match="SparseLayer with the projection 'pinhole'"):
        FeaturesWriter().encode_features(features, 1.0)


@pytest.mark.parametrize("layer_count", [0, 3])
def test_a_message_with_an_unexpected_layer_count_is_rejected(layer_count):
    message_fields = encode_features_message(make_sparse_features(np.ones((2, 3), np.float32)), 1.0)
    with pytest.raises(InputError, match="expected the model's layer"):
        round_trip_message(message_fields | {"layers": message_fields["layers"] * layer_count})


def assert_features_equal(actual, expected):
    for field in fields(expected):
        if not field.name.endswith("_layer"):
            assert getattr(actual, field.name) == getattr(expected, field.name)
    for layer, expected_layer in zip(actual.layers, expected.layers, strict=True):
        assert (layer.name, layer.frustum) == (expected_layer.name, expected_layer.frustum)
        for name in ("pixels", "depth", "context"):
            torch.testing.assert_close(
                getattr(layer, name), getattr(expected_layer, name).cpu(), rtol=0, atol=0
            )


@given(
    arrays(
        np.float32, st.tuples(st.integers(0, 5), st.integers(1, 9)), elements=st.sampled_from([0, 0.25, 1])
    )
)
def test_features_survive_a_round_trip_exactly(depth):
    sent = make_sparse_features(depth)
    assert_features_equal(round_trip_message(encode_features_message(sent, 0.5)), sent)


def test_a_narrow_depth_distribution_encodes_only_its_non_zero_bins(device):
    sent = make_sparse_features(np.eye(300, dtype=np.float32)[:100], device)
    assert get_serialized_size(encode_features_message(sent, 0.5)) < 100 * 40 + 1000
    assert_features_equal(round_trip_message(encode_features_message(sent, 0.5)), sent)


def test_measured_depth_uses_one_bit_per_bin_and_odometry_is_preserved():
    sent = make_sparse_features(np.random.default_rng(0).random((601, 333)) < 0.5)
    sent = replace(sent, odometry=Odometry("odom", 1.5, -2.0, 0.1, 0.7))
    assert get_serialized_size(encode_features_message(sent, 0.5)) < 601 * (333 / 8 + 25) + 1000
    assert_features_equal(round_trip_message(encode_features_message(sent, 0.5)), sent)


def test_dense_float16_rows_are_decoded():
    sent = make_sparse_features(np.eye(3, dtype=np.float32))
    message = encode_features_message(sent, 1.0)
    data = np.eye(3, dtype="<f2").view(np.uint8)
    message["layers"][0]["depth"] = {"width": 3, "encoding": "float16", "data": data}
    assert_features_equal(round_trip_message(message), sent)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"encoding": "float8"}, "'float8' is unknown"),
        ({"run_starts": [0, 1, 3]}, "runs do not match"),
        ({"run_lengths": [1, 1]}, "runs do not match"),
        ({"data": [0] * 8}, "runs do not match"),
        ({"encoding": "bits"}, "bits do not match"),
        ({"width": 2**31}, "over the limit"),
    ],
)
def test_malformed_values_are_rejected(change, cause):
    message = encode_features_message(make_sparse_features(np.eye(3, dtype=np.float32)), 1.0)
    message["layers"][0]["depth"] |= change
    with pytest.raises(InputError, match=f"camera front.*{cause}"):
        round_trip_message(message)


def test_a_delta_encoded_sparse_layer_is_rejected():
    message = encode_features_message(make_sparse_features(np.eye(3, dtype=np.float32)), 1.0)
    message["layers"][0]["key_sequence"] -= 1
    with pytest.raises(InputError, match="key frame"):
        round_trip_message(message)
