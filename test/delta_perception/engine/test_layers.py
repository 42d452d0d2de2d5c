"""At threshold 0, each layer type equals torch and runs sparsely."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from delta_perception.engine.plan import DenseStep
from test.delta_perception.engine.support import (
    FunctionModule,
    assert_equals_dense,
    make_video,
    randomise_weights,
)

C = 12


def apply_squeeze_excite(parts, image):
    gate = parts.up(parts.down(F.adaptive_avg_pool2d(image, 1).flatten(1)).relu()).sigmoid()
    return image * gate.view(len(image), -1, 1, 1).expand_as(image)


def apply_weighted_fusion(parts, image):
    weights = parts.weights.weight.relu()[0] + 0.1
    weights = weights / weights.sum()
    coarse = F.interpolate(F.max_pool2d(image, 2), size=image.shape[2:])
    return F.silu(weights[0] * image + weights[1] * coarse)


def mutate_view(parts, image):
    image = parts.conv(image)
    image.flatten(2).mul_(2)
    return image


SPARSE_MODULES = {
    "3x3": nn.Conv2d(C, 20, 3, padding=1),
    "wide": nn.Sequential(nn.Conv2d(C, 136, 1), nn.ReLU(), nn.Conv2d(136, 70, 3, 2, 1)),
    "asymmetric": nn.Conv2d(C, 5, (2, 5), (3, 2), (1, 0)),
    "large kernel": nn.Conv2d(C, 8, 9, padding=4),
    "dilated": nn.Conv2d(C, 8, 3, padding=5, dilation=5),
    "dilated and strided": nn.Conv2d(C, 8, 3, 2, 2, dilation=(2, 3)),
    "same with an even kernel": nn.Conv2d(C, 8, 4, padding="same"),
    "more padding than kernel": nn.Conv2d(C, 8, 1, padding=2),
    "reflected": nn.Conv2d(C, 8, 3, padding=1, padding_mode="reflect"),
    "grouped": nn.Sequential(nn.Conv2d(C, 150, 1), nn.Conv2d(150, 135, 3, padding=1, groups=5)),
    "depthwise": nn.Conv2d(C, C, 5, 2, 2, groups=C),
    "depthwise doubling": nn.Conv2d(C, 2 * C, 3, groups=C),
    "depthwise residual": FunctionModule(
        lambda parts, x: parts.conv(x) + x, conv=nn.Conv2d(C, C, 3, padding=1, groups=C)
    ),
    "transposed": nn.ConvTranspose2d(C, 7, 4, 2, 1),
    "transposed with gaps": nn.ConvTranspose2d(C, 6, (2, 3), 3, (0, 3), (1, 2), groups=2, dilation=(1, 2)),
    "transposed unstrided": nn.ConvTranspose2d(C, 6, 2, padding=2),
    "transposed depthwise": nn.ConvTranspose2d(C, C, 4, 2, 1, groups=C),
    "batch norm alone": nn.BatchNorm2d(C),
    "max pool": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "dilated max pool": nn.MaxPool2d(2, 1, dilation=2),
    "average pool": nn.AvgPool2d(3, 2, 1, count_include_pad=False, ceil_mode=True),
    "adaptive pool": nn.AdaptiveAvgPool2d((3, 5)),
    "adaptive max pool": nn.AdaptiveMaxPool2d((4, 3)),
    "global pools": FunctionModule(
        lambda parts, x: (x.mean((2, 3)), F.adaptive_max_pool2d(x, 1), x.amax((-1, -2), True))
    ),
    "nearest": nn.Upsample(scale_factor=2),
    "nearest by eight": nn.Sequential(nn.AvgPool2d(4), nn.Upsample(scale_factor=8)),
    "nearest by almost two": nn.Upsample(scale_factor=2.02),
    "nearest exact": nn.Upsample((25, 20), mode="nearest-exact"),
    "bilinear": nn.Upsample(scale_factor=1.7, mode="bilinear"),
    "bilinear aligned": nn.Upsample((30, 11), mode="bilinear", align_corners=True),
    "zero padding": nn.ZeroPad2d((0, 1, 2, -1)),
    "concatenation": FunctionModule(
        lambda parts, x: torch.cat([x, parts.conv(x), 2 - x], 1).relu(), conv=nn.Conv2d(C, 5, 1)
    ),
    "slices": FunctionModule(lambda parts, x: x.chunk(2, 1)[1][..., 1::2, :-3] - x[:, 1:7, 1::2, 3:] / 4),
    "squeeze and excite": FunctionModule(apply_squeeze_excite, down=nn.Linear(C, 3), up=nn.Linear(3, C)),
    "spatial gate": FunctionModule(
        lambda parts, x: x * parts.conv(x).sigmoid(), conv=nn.Conv2d(C, 1, 3, padding=1)
    ),
    "weighted fusion": FunctionModule(apply_weighted_fusion, weights=nn.Linear(2, 1)),
    "many consumers": FunctionModule(
        lambda parts, x: {size: F.max_pool2d(x, (1, size)) for size in range(1, 7)}
    ),
    "in place": FunctionModule(
        lambda parts, x: parts.conv(x).add_(x).add_(x, alpha=2).relu_(), conv=nn.Conv2d(C, C, 1)
    ),
    "reused before its activation": FunctionModule(
        lambda parts, x: (x.relu(), x + x, F.dropout(x, training=False) * 3)
    ),
}
ACTIVATIONS = (
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.SiLU(), nn.Sigmoid(), nn.Hardswish(), nn.Hardsigmoid()),
    *(nn.GELU(), nn.GELU("tanh"), nn.Tanh(), nn.Softplus()),
)
SPARSE_MODULES |= {
    str(activation): FunctionModule(lambda parts, x: parts.activation(4 * x), activation=activation)
    for activation in ACTIVATIONS
}

DENSE_MODULES = {
    "group_norm": nn.GroupNorm(3, C),
    "softmax": nn.Softmax(1),
    "pixel_shuffle": nn.PixelShuffle(2),
    "as_strided": FunctionModule(lambda parts, x: x.as_strided((2, C, 5, 5), x.stride())),
    "flip": FunctionModule(lambda parts, x: x.flip(0) + x),
    "view": FunctionModule(mutate_view, conv=nn.Conv2d(C, C, 1)),
}


def get_dense_steps(network):
    return [step for step in network.plan.steps if isinstance(step, DenseStep)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", SPARSE_MODULES)
def test_layer_is_sparse_and_equals_torch(name, device):
    module = randomise_weights(nn.Sequential(nn.Conv2d(3, C, 1), SPARSE_MODULES[name]))
    network = assert_equals_dense(module, make_video((2, 3, 19, 37)), device)
    assert get_dense_steps(network) == []
    assert 0 < network.last_frame.work_share < 0.7


@pytest.mark.parametrize("name", DENSE_MODULES)
def test_unsupported_operation_runs_densely_with_reason_in_plan(name, device):
    module = nn.Sequential(nn.Conv2d(3, C, 3), DENSE_MODULES[name])
    channels = module.cpu()(torch.zeros(2, 3, 9, 9)).shape[1]
    module = randomise_weights(nn.Sequential(module, nn.Conv2d(channels, 4, 3)))
    network = assert_equals_dense(module, make_video((2, 3, 15, 17)), device)
    assert f"{name}: " in str(network.plan)
    assert get_dense_steps(network)


@pytest.mark.parametrize("channels", [1, 4, 5, 80])
def test_input_with_any_channel_count_equals_torch(channels, device):
    module = randomise_weights(
        FunctionModule(
            lambda parts, x: parts.conv(x) + F.avg_pool2d(x, 1), conv=nn.Conv2d(channels, channels, 3, 1, 1)
        )
    )
    network = assert_equals_dense(module, make_video((1, channels, 21, 33)), device)
    assert network.last_frame.work_share < 0.2


def test_normalising_uint8_frames_folds_into_change_detection(device):
    def forward(parts, frames):
        return parts.conv((frames / 255 - parts.mean.weight[0]).permute(0, 3, 1, 2).contiguous() * 4)

    module = randomise_weights(FunctionModule(forward, conv=nn.Conv2d(3, 8, 3), mean=nn.Linear(3, 1)))
    clip = [
        (frame * 40 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1) for frame in make_video((2, 3, 20, 70))
    ]
    network = assert_equals_dense(module, clip, device)
    assert [step.name for step in network.plan.steps] == ["input", "parts.conv"]
