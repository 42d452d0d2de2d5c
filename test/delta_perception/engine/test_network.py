"""The public interface of the network that `convert` returns."""

import pytest
import torch
from torch import nn

from delta_perception import Thresholds, convert
from delta_perception.errors import InputError
from test.delta_perception.engine import support
from test.delta_perception.engine.support import (
    FunctionModule,
    assert_equals_dense,
    assert_outputs_close,
    disable_dense_mode,
    make_small_resnet,
    make_video,
    randomise_weights,
)

SHAPE = (2, 3, 64, 96)


@pytest.fixture
def module(device):
    return make_small_resnet().to(device)


@pytest.fixture
def clip(device):
    return [frame.to(device) for frame in make_video(SHAPE, frame_count=6)]


def test_resnet_equals_dense_and_skips_most_work(module, clip, device):
    network = assert_equals_dense(module, clip, device)
    assert 0 < network.last_frame.work_share < 0.4
    network(clip[-1])
    assert network.last_frame.work_share == 0


def test_outputs_are_copies_unless_copy_is_false(module, clip):
    network = convert(module, clip[0])
    copied, view = network(clip[0]), network(clip[0], copy=False)
    snapshot = copied.clone()
    latest = network(clip[1])
    assert copied.is_contiguous()
    assert torch.equal(copied, snapshot)
    assert torch.equal(view.to(latest.dtype), latest)
    assert not torch.equal(copied, latest)


def test_change_mask_equals_changed_output_pixels(module, clip):
    network = disable_dense_mode(convert(module, clip[0], 0.1))
    previous = network(clip[0])
    assert network.changed_outputs()[0].all()
    current = network(clip[1])
    assert torch.equal(network.changed_outputs()[0], (current != previous).any(dim=1))
    assert 0 < network.changed_outputs()[0].float().mean() < 0.5


def test_reset_affects_only_selected_cameras(module, clip, device):
    network = convert(module, clip[0], Thresholds(5.0, refresh_frames=0))
    stale = network(clip[0])
    network.reset([1])
    result = network(clip[0] + 0.5)
    assert torch.equal(result[0], stale[0])
    assert_outputs_close(result[1], module(clip[0] + 0.5)[1], device)
    assert torch.equal(network(clip[0] + 1), result)


def test_outputs_are_bitwise_reproducible_after_reset(module, clip):
    network = convert(module, clip[0], 0.2)
    first = [network(frame) for frame in clip]
    network.reset()
    assert all(torch.equal(network(frame), result) for frame, result in zip(clip, first, strict=True))


def test_global_motion_switches_to_dense_mode_and_back(module, clip, device):
    network = convert(module, clip[0])
    dense_modes = []
    for frame in [*clip[:2], *(clip[0].roll(offset, 3) for offset in range(1, 5)), *clip]:
        assert_outputs_close(network(frame), module(frame), device)
        dense_modes.append(network.last_frame.dense)
    assert dense_modes == [True, False, False, *[True] * 5, *[False] * 4]


def test_nan_does_not_persist_into_next_frame(module, clip, device):
    network = disable_dense_mode(convert(module, clip[0], 0.01))
    non_finite = clip[0].clone()
    non_finite[0, 1, 20, 20], non_finite[1, 0, 5, 5] = torch.nan, torch.inf
    network(clip[0])
    assert network(non_finite)[0].isnan().any()
    assert (network(clip[0]) - module(clip[0])).abs().max() < 0.1
    assert not network.last_frame.dense


def test_threshold_scale_multiplies_every_threshold(module, clip, device):
    network = disable_dense_mode(convert(module, clip[0], 0.1))
    network(clip[0])
    network.threshold_scale = 100
    network(clip[1])
    assert network.last_frame.work_share < 0.1
    network.threshold_scale = 0
    for frame in clip[1:3]:
        assert_outputs_close(network(frame), module(frame), device)


def test_lowering_thresholds_clears_accumulated_error(module, clip, device):
    network = convert(module, clip[0], 0.8)
    for frame in clip[:3]:
        network(frame)
    network.thresholds = 0
    assert_outputs_close(network(clip[2]), module(clip[2]), device)


def test_inputs_can_be_passed_by_keyword():
    module, frame = nn.Conv2d(3, 4, 1), torch.rand(1, 3, 8, 8)
    network = convert(module, frame)
    torch.testing.assert_close(network(input=frame), module(input=frame))
    with pytest.raises(InputError, match=r"takes \['input'\] by name"):
        network(image=frame)


class StatefulModule(nn.Module):
    def __init__(self, update_state):
        super().__init__()
        self.update_state, self.conv, self.previous, self.history = update_state, nn.Conv2d(3, 3, 1), None, []

    def forward(self, image):
        previous = self.history[-1] if self.history else 0 if self.previous is None else self.previous
        result = self.conv(image) - previous
        self.update_state(self, image)
        return result


@pytest.mark.parametrize(
    "update_state",
    [
        lambda module, image: setattr(module, "previous", image.detach()),
        lambda module, image: setattr(module, "previous", (module.previous or 0) + 1),
        lambda module, image: module.history.append(image),
    ],
)
def test_stateful_module_is_rejected_and_not_modified(update_state):
    module = StatefulModule(update_state)
    with pytest.raises(InputError, match=r"changes its own (previous|history) on each call"):
        convert(module, torch.rand(1, 3, 8, 8))
    assert (module.previous, module.history) == (None, [])


def test_module_with_write_only_attribute_is_converted():
    module, frame = (
        StatefulModule(lambda module, image: setattr(module, "size", image.shape)),
        torch.rand(1, 3, 8, 8),
    )
    torch.testing.assert_close(convert(module, frame)(frame), module(frame))


def test_multiple_inputs_and_nested_outputs_equal_torch(device):
    def forward(parts, colour, depth):
        fused = parts.colour(colour) + parts.depth(depth)
        return {"both": fused, "more": [fused.relu(), fused.sum()]}

    module = randomise_weights(
        FunctionModule(forward, colour=nn.Conv2d(3, 8, 3), depth=nn.Conv2d(1, 8, 3))
    ).to(device)
    clips = [
        [frame.to(device) for frame in make_video((1, channels, 20, 30), seed=channels)]
        for channels in (3, 1)
    ]
    network = convert(module, [clip[0] for clip in clips])
    for inputs in zip(*clips, strict=True):
        assert_outputs_close(network(*inputs), module(*inputs), device)
    assert [mask is None for mask in network.changed_outputs()] == [False, False, True]


def test_conversion_supports_inference_mode_and_preserves_weights(module, clip, device):
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    with torch.inference_mode():
        network = convert(module, clip[0].clone())
        network(clip[0].clone())
    assert_outputs_close(network(clip[1].requires_grad_()), module(clip[1].detach()), device)
    assert all(torch.equal(weights[name], value) for name, value in module.state_dict().items())


@pytest.mark.gpu
def test_fp16_overflow_falls_back_to_fp32_in_same_frame():
    module = randomise_weights(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1))).to(support.GPU)
    module[0].weight *= 1000
    frame = make_video(SHAPE)[0].to(support.GPU)
    network = convert(module, frame)
    network(frame)
    with pytest.warns(RuntimeWarning, match="overflowed fp16.*densely in fp32"):
        result = network(frame * 100)
    torch.testing.assert_close(result, module(frame * 100))
    torch.testing.assert_close(network(frame), module(frame))


@pytest.mark.gpu
@pytest.mark.parametrize("gain", [1e6, 1e-8])
def test_network_outside_fp16_range_runs_in_fp32_from_first_frame(gain):
    module, frame = (
        randomise_weights(nn.Conv2d(3, 8, 3, bias=False)).to(support.GPU),
        make_video(SHAPE)[0].to(support.GPU),
    )
    module.weight *= gain
    with pytest.warns(RuntimeWarning, match="densely in fp32"):
        network = convert(module, frame, 0.1)
    torch.testing.assert_close(network(frame), module(frame), atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        (torch.zeros(1, 3, 8, 9), "shape is .*9.* converted for .*8"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "type is torch.uint8"),
        (torch.zeros(1, 3, 8, 8, device="meta"), "device is meta"),
        (torch.zeros(1, 3, 8, 8).numpy(), "torch tensor, not of type ndarray"),
    ],
)
def test_invalid_input_error_names_mismatch(invalid_input, message):
    with pytest.raises(InputError, match=message):
        convert(nn.Conv2d(3, 4, 1), torch.zeros(1, 3, 8, 8))(invalid_input)


@pytest.mark.parametrize(
    ("candidate", "threshold", "message"),
    [
        (FunctionModule(lambda _, x: x if x.sum() > 0 else -x), 0, "cannot be traced"),
        (FunctionModule(lambda _, x: x[x > 0]), 0, "cannot be traced"),
        (nn.Conv2d(5, 4, 1), 0, "cannot be traced on this example"),
        (nn.BatchNorm2d(3), 0, r"training mode. Call `module.eval\(\)`"),
        (nn.Conv2d(3, 4, 1, device="meta"), 0, "Move them to one device"),
        (torch.relu, 0, "takes a torch.nn.Module"),
        (nn.Conv2d(3, 4, 1), -0.1, "0 or more"),
        (nn.Conv2d(3, 4, 1), float("nan"), "finite"),
        (nn.Conv2d(3, 4, 1), Thresholds(layers={"layer9": 1.0}), "lacks: layer9"),
    ],
)
def test_invalid_module_or_threshold_is_rejected_with_cause(candidate, threshold, message):
    with pytest.raises(InputError, match=message):
        convert(candidate, torch.zeros(1, 3, 8, 8), threshold)


def test_thresholds_round_trip_through_json():
    thresholds = Thresholds(0.3, {"conv1": 0.25}, dilation=7, refresh_frames=10)
    assert Thresholds.from_json(thresholds.to_json()) == thresholds
    with pytest.raises(InputError, match="inptu"):
        Thresholds.from_json('{"inptu": 1}')
