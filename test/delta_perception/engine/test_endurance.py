"""Long runs: the error stays bounded, a NaN does not persist, and memory use is constant."""

import pytest
import torch

from delta_perception import convert
from delta_perception.engine.tuning import compute_relative_error
from delta_perception.models.resnet import ResNet50
from test.delta_perception.engine.support import (
    disable_dense_mode,
    make_small_resnet,
    make_video,
    randomise_weights,
)


def test_error_stays_bounded_under_brightness_ramp_and_nan_frame(device):
    frame_count, check_count = (100_000, 100) if device.type == "cuda" else (1_200, 40)
    module = make_small_resnet(16).to(device)
    clip = torch.stack(make_video((1, 3, 64, 64), frame_count=7, blob_size=6)).to(device)
    network = disable_dense_mode(convert(module, clip[0], 0.1))
    errors = []
    for index in range(frame_count):
        brightness = torch.nan if index == frame_count // 2 else 1 + index / frame_count
        result = network(torch.mul(clip[index % len(clip)], brightness, out=network.input), copy=False)
        if index == frame_count // 2:
            assert result.isnan().all()
        if index % (frame_count // check_count) == 1 and index > 1:  # the frame after the NaN is among these
            errors.append(compute_relative_error([module(network.input)], [result]))
    assert 0 < max(errors) < 0.1
    assert max(errors[check_count // 2 :]) < 1.1 * max(errors[: check_count // 2])


def test_state_size_is_close_to_dense_activation_size(device):
    frames = torch.zeros(1, 96, 128, 3, dtype=torch.uint8, device=device)
    network = convert(randomise_weights(ResNet50(blocks=(1, 1, 1, 1))).to(device), frames)
    activation_bytes = sum(network.get_layer_state(layer.name).nbytes for layer in network.plan.layers)
    assert activation_bytes < network.count_state_bytes() <= 1.2 * activation_bytes


@pytest.mark.gpu
def test_frames_allocate_no_gpu_memory():
    clip = [frame.cuda() for frame in make_video((2, 3, 64, 96))]
    network = convert(make_small_resnet().cuda(), clip[0], 0.1)
    allocation_count = torch.cuda.memory_stats()["allocation.all.allocated"]
    for frame in clip:
        network(frame, copy=False)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocation_count
