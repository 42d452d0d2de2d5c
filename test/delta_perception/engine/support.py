import torch
from torch import nn
from torch.utils import _pytree as pytree

from delta_perception import convert

GPU = torch.device("cuda")


def is_fp16_device(device):
    return device.type == "cuda"


class FunctionModule(nn.Module):
    """Wraps `forward(parts, *inputs)` as a module whose submodules are `parts`."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function, self.parts = forward, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def randomise_weights(module, seed=0):
    """Initialise weights that keep activations near unit scale, and batch norms that are not the identity."""
    torch.manual_seed(seed)
    for submodule in module.modules():
        if isinstance(submodule, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_normal_(submodule.weight, nonlinearity="linear")
        if isinstance(submodule, nn.BatchNorm2d):
            for values in (submodule.weight, submodule.running_var):
                nn.init.uniform_(values, 0.7, 1.3)
            nn.init.normal_(submodule.running_mean, std=0.2)
        if isinstance(getattr(submodule, "bias", None), torch.Tensor):
            nn.init.normal_(submodule.bias, std=0.2)
    return module.eval().requires_grad_(False)


def make_small_resnet(channels=72):
    def make_block(input_channels, output_channels, kernel_size, stride):
        return nn.Sequential(
            nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2),
            nn.BatchNorm2d(output_channels),
        )

    def forward(parts, image):
        image = parts.pool(parts.stem(image).relu())
        inner = parts.middle(parts.reduce(image).relu()).relu()
        image = (parts.expand(inner) + parts.shortcut(image)).relu()
        return (parts.last(image) + image).relu()

    return randomise_weights(
        FunctionModule(
            forward,
            stem=make_block(3, 16, 7, 2),
            pool=nn.MaxPool2d(3, 2, 1),
            reduce=make_block(16, 8, 1, 1),
            middle=make_block(8, 8, 3, 2),
            expand=make_block(8, channels, 1, 1),
            shortcut=make_block(16, channels, 1, 2),
            last=make_block(channels, channels, 3, 1),
        )
    )


def make_video(shape, frame_count=4, blob_size=3, seed=0):
    """Return frames of a static background with one noise patch, at a new position and camera per frame."""
    generator = torch.Generator().manual_seed(seed)
    background = torch.randn(shape, generator=generator)
    clip = []
    for index in range(frame_count):
        top, left = (int(torch.randint(size, (), generator=generator)) for size in shape[2:])
        frame = background.clone()
        frame[index % shape[0], :, top : top + blob_size, left : left + blob_size].normal_(
            generator=generator
        )
        clip.append(frame)
    return clip


def disable_dense_mode(network):
    """Force sparse mode: small test images change so much that the network would switch to dense mode."""
    network._runner.max_sparse_work_share = 2.0
    network.reset()
    return network


def assert_outputs_close(actual, expected, device):
    actual, structure = pytree.tree_flatten(actual)
    expected, expected_structure = pytree.tree_flatten(expected)
    assert structure == expected_structure
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        tolerance = (6e-3 if is_fp16_device(device) else 2e-5) * max(1e-3, float(expected_leaf.abs().max()))
        torch.testing.assert_close(actual_leaf, expected_leaf, rtol=0, atol=tolerance)


def assert_equals_dense(module, clip, device):
    module, clip = module.to(device), [frame.to(device) for frame in clip]
    network = disable_dense_mode(convert(module, clip[0]))
    for index, frame in enumerate(clip):
        assert_outputs_close(network(frame), module(frame.clone()), device)
        assert network.last_frame.dense == (index == 0)
    return network
