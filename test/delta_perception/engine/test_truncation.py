"""With non-zero thresholds: equivalence to the paper's equations, and the error bound of each layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from delta_perception import Thresholds, convert
from delta_perception.engine.layers import ConvolutionLayer
from test.delta_perception.engine.support import (
    disable_dense_mode,
    is_fp16_device,
    make_small_resnet,
    make_video,
)


class AccumulateAndTruncate:
    """A non-linear layer as defined by Parger et al. (CVPR 2022). It takes and returns deltas."""

    def __init__(self, function, threshold):
        self.function, self.threshold = function, threshold
        self.accumulated = None

    def __call__(self, delta):
        if self.accumulated is None:
            self.accumulated, self.truncated = delta, torch.zeros_like(delta)
            return self.function(delta)
        total = self.accumulated + self.truncated + delta
        emitted = self.function(total) - self.function(self.accumulated)
        is_propagated = emitted.abs().amax(dim=1, keepdim=True) > self.threshold
        self.accumulated = torch.where(is_propagated, total, self.accumulated)
        self.truncated = torch.where(is_propagated, 0, self.truncated + delta)
        return emitted * is_propagated


class PaperResNet:
    """A reference implementation of `make_small_resnet` that propagates only deltas."""

    def __init__(self, module, thresholds):
        self.parts, self.thresholds = module.parts, thresholds
        self.relu = {name: AccumulateAndTruncate(F.relu, value) for name, value in thresholds.layers.items()}
        self.image = self.pool_input = self.output = 0
        self.is_first_frame = True

    def apply_linear(self, name, delta):
        """Apply the linear layer `name` to `delta`. The bias is added on the first frame only."""
        layer = self.parts[name]
        return layer(delta) - (0 if self.is_first_frame else layer(torch.zeros_like(delta)))

    def apply_activated(self, name, delta, shortcut=0):
        return self.relu[f"parts.{name}.0"](self.apply_linear(name, delta) + shortcut)

    def apply_max_pool(self, delta):
        previous = 0 if self.is_first_frame else self.parts.pool(self.pool_input)
        self.pool_input = self.pool_input + delta
        return self.parts.pool(self.pool_input) - previous

    def __call__(self, frame, input_threshold):
        delta, radius = frame - self.image, self.thresholds.dilation
        if not self.is_first_frame:
            changed = delta.abs().amax(dim=1, keepdim=True) > input_threshold
            delta = delta * F.max_pool2d(changed.double(), 2 * radius + 1, 1, radius)
        self.image = self.image + delta
        delta = self.apply_max_pool(self.apply_activated("stem", delta))
        inner = self.apply_activated("middle", self.apply_activated("reduce", delta))
        delta = self.apply_activated("expand", inner, self.apply_linear("shortcut", delta))
        self.output = self.output + self.apply_activated("last", delta, delta)
        self.is_first_frame = False
        return self.output


def make_drifting_video(frame_count, shape=(2, 3, 64, 96)):
    """Return a `make_video` clip plus a slow drift, which is truncated until it exceeds the thresholds."""
    drift = torch.rand(shape, generator=torch.Generator().manual_seed(1)) * (torch.arange(shape[3]) < 30)
    return [
        frame + 0.04 * index * drift
        for index, frame in enumerate(make_video(shape, frame_count, blob_size=9))
    ]


def test_cpu_backend_equals_paper_equations_in_float64():
    module, clip = make_small_resnet().double(), [frame.double() for frame in make_drifting_video(16)]
    layers = {f"parts.{name}.0": 0.2 for name in ("stem", "reduce", "middle", "expand", "last")}
    thresholds = Thresholds(0.4, layers, dilation=2, refresh_frames=0)
    network, reference = (
        disable_dense_mode(convert(module, clip[0], thresholds)),
        PaperResNet(module, thresholds),
    )
    for frame in clip:
        samples = frame[:, :, 1::2, (2 * torch.arange(32) + 1) * 96 // 64]
        contrast = (samples - samples.mean((1, 2, 3), keepdim=True)).abs().mean((1, 2, 3), keepdim=True)
        torch.testing.assert_close(network(frame), reference(frame, 0.4 * contrast), rtol=0, atol=1e-11)
    assert (network(clip[-1]) - module(clip[-1])).abs().max() > 0.05, "nothing was truncated"


def recompute_layer(layer, network):
    def get_state(source):
        return network.get_layer_state(source.name).double().cpu()

    if not isinstance(layer, ConvolutionLayer):
        return F.max_pool2d(get_state(layer.source), 3, 2, 1)
    values = F.conv2d(get_state(layer.source), layer.weight, layer.bias, layer.stride, layer.padding)
    values += get_state(layer.residual) if layer.residual else 0
    return values.relu() if layer.activation else values


def test_each_layer_stays_within_its_threshold_of_its_stored_inputs(device):
    clip = [frame.to(device) for frame in make_drifting_video(8)]
    network = disable_dense_mode(convert(make_small_resnet().to(device), clip[0], 0.3))
    truncated_count = 0
    for frame in clip:
        network(frame)
        for layer in network.plan.layers[1:]:
            expected = recompute_layer(layer, network)
            tolerance = (2e-3 if is_fp16_device(device) else 1e-5) * expected.abs().max()
            error = (network.get_layer_state(layer.name).cpu() - expected).abs().max()
            assert error <= network.thresholds.layers[layer.name] + tolerance, layer.name
            truncated_count += error > 2 * tolerance
    assert truncated_count > 20


def make_change_detector(frame, device, **thresholds):
    """Return a network initialised with `frame`, and a function from the next frame to its change mask."""
    network = disable_dense_mode(
        convert(nn.Conv2d(3, 8, 1).to(device), frame.to(device), Thresholds(**thresholds))
    )
    network(frame.to(device))

    def detect_changes(next_frame):
        network(next_frame.to(device))
        return network.changed_input().cpu()

    return network, detect_changes


@pytest.mark.parametrize("dilation", [0, 4, 31])
def test_change_mask_is_dilated(dilation, device):
    frame = make_video((2, 3, 45, 100))[0]
    _, detect_changes = make_change_detector(frame, device, input=0.5, dilation=dilation, refresh_frames=0)
    impulses = torch.zeros(2, 1, 45, 100)
    impulses[0, 0, 0, 31] = impulses[1, 0, 30, 64] = impulses[1, 0, 44, 99] = 1
    expected = F.max_pool2d(impulses, 2 * dilation + 1, 1, dilation)[:, 0] > 0
    assert torch.equal(detect_changes(frame + 0.02 + impulses), expected)


def test_change_detection_is_invariant_to_camera_brightness(device):
    before, after = (
        torch.cat([frame, frame / 10]) for frame in make_video((1, 3, 64, 64), frame_count=2, blob_size=12)
    )
    bright, dim = make_change_detector(before, device, input=0.4, refresh_frames=0)[1](after)
    assert bright.sum() > 50
    assert torch.equal(bright, dim)


def test_noise_raises_threshold_without_masking_real_change(device):
    scene, generator = make_video((1, 3, 96, 96))[0], torch.Generator().manual_seed(2)
    before, after = (scene + 0.07 * torch.randn(scene.shape, generator=generator) for _ in range(2))
    after[..., 40:44, 40:44] += 1.2
    change_mask = make_change_detector(before, device, input=0.3, dilation=0, refresh_frames=0)[1](after)
    assert ((after - before).abs().amax(dim=1) > 0.3 * 0.8).sum() > 200, "too little noise for the test"
    assert change_mask[0, 40:44, 40:44].all()
    assert change_mask.sum() < 24


def test_every_pixel_is_refreshed_once_per_period(device):
    frame = make_video((2, 3, 23, 40))[0]
    network, detect_changes = make_change_detector(frame, device, input=1.0, refresh_frames=5)
    counts = sum(detect_changes(frame + 0.05).int() for _ in range(5))
    assert (counts == 1).all()
    torch.testing.assert_close(
        network.get_layer_state("input").cpu().float(), frame + 0.05, rtol=0, atol=2e-3
    )
