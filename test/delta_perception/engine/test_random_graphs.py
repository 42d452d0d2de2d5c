"""Random small graphs with edge-case input sizes equal torch at threshold 0."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from test.delta_perception.engine.support import assert_equals_dense, make_video, randomise_weights


class RandomGraph(nn.Module):
    """Each step reads one or two earlier values. Values that are no step's first operand are the outputs."""

    def __init__(self, rng, example, step_count):
        super().__init__()
        self.parts, self.edges = nn.ModuleList(), []
        values = [example]
        for _ in range(step_count):
            first, second = (
                len(values) - 1 - min(rng.randrange(3), len(values) - 1),
                rng.randrange(len(values)),
            )
            self.parts.append(make_random_layer(rng, *values[first].shape[1:]).eval())
            self.edges.append((first, second, rng.choice(["none"] * 3 + ["add", "multiply", "concatenate"])))
            values.append(self.run_step(len(self.edges) - 1, values))

    def run_step(self, index, values):
        first, second, merge = self.edges[index]
        value, other = self.parts[index](values[first]), values[second]
        if merge == "none":
            return value
        if other.shape[2:] not in (value.shape[2:], (1, 1)) or merge == "concatenate":
            other = F.interpolate(other, size=value.shape[2:], mode=("nearest", "bilinear")[index % 2])
        if merge == "concatenate":
            return torch.cat([value, other], dim=1)
        channels = min(value.shape[1], other.shape[1])
        value, other = value[:, :channels], other[:, -channels:]
        return value + other if merge == "add" else value * other.sigmoid()

    def forward(self, image):
        values = [image]
        for index in range(len(self.parts)):
            values.append(self.run_step(index, values))
        consumed = {first for first, _, _ in self.edges}
        return [value for index, value in enumerate(values) if index and index not in consumed]


def make_random_layer(rng, channels, height, width):
    groups = rng.choice([count for count in (1, 1, 1, 2, 3, channels) if channels % count == 0])
    output_channels = groups * rng.choice([1, 2] if groups > 3 else [1, 3, 8, 23, 65])
    kernel, stride, dilation = (
        [rng.choice(options) for _ in "yx"] for options in ((1, 2, 3, 5), (1, 1, 2, 3), (1, 1, 2))
    )
    padding = [step * (size - 1) // 2 + (size + 1) % 2 for size, step in zip(kernel, dilation, strict=True)]
    activation = rng.choice([nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.Hardswish(), nn.GELU()])
    convolution = nn.Conv2d(channels, output_channels, kernel, stride, padding, dilation, groups)
    candidates = [
        *[nn.Sequential(convolution, nn.BatchNorm2d(output_channels), activation)] * 4,
        nn.Sequential(activation, convolution),
        nn.MaxPool2d(3, stride, 1),
        nn.AvgPool2d(3, stride, 1, ceil_mode=rng.random() < 0.5),
        nn.AdaptiveAvgPool2d(1),
        nn.Sequential(nn.Softmax(1), nn.BatchNorm2d(channels)),
    ]
    if height * width < 300:
        candidates += [
            nn.ConvTranspose2d(channels, output_channels, kernel, stride, 0, 0, groups, dilation=dilation)
        ] * 2
    return rng.choice(candidates)


@pytest.mark.parametrize("seed", range(30))
def test_random_graph_equals_torch(seed, device):
    rng = random.Random(seed)
    shape = [rng.choice(options) for options in ((1, 2, 3), (1, 3, 7), (1, 2, 9, 31), (1, 5, 32, 33, 67))]
    clip = make_video(shape, frame_count=4, blob_size=2, seed=seed)
    assert_equals_dense(randomise_weights(RandomGraph(rng, clip[0], step_count=6), seed), clip, device)
