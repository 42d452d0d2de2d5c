"""Standard networks as their libraries build them, and three that are assembled from standard modules."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

HUB_NAMES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
}


def load_pretrained(name: str, weights: Path | None, levels: tuple[int, ...] = (4,)) -> nn.Module:
    """Load a feature extractor from the hub, or from `NAME.safetensors` in the directory `weights`."""
    network = timm.create_model(
        HUB_NAMES[name], pretrained=not weights, features_only=True, out_indices=levels
    )
    if weights:
        state_dict = load_file(weights / f"{name}.safetensors")
        network.load_state_dict({key: state_dict[key] for key in network.state_dict()})
    return network


def make_conv_block(
    convolution: nn.Conv2d | nn.ConvTranspose2d, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), activation())


class BiFpnNode(nn.Module):
    """A BiFPN node: a normalised weighted sum, then a separable convolution."""

    def __init__(self, input_count: int, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(input_count))
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.pointwise = make_conv_block(nn.Conv2d(width, width, 1), nn.Identity)

    def forward(self, *levels: Tensor) -> Tensor:
        weights = self.weights.relu() / (self.weights.relu().sum() + 1e-4)
        total = sum(weights[index] * level for index, level in enumerate(levels))
        return self.pointwise(self.depthwise(F.silu(total)))


class BiFpnLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.down_middle, self.down_fine = BiFpnNode(2, width), BiFpnNode(2, width)
        self.up_middle, self.up_coarse = BiFpnNode(3, width), BiFpnNode(2, width)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        fine, middle, coarse = levels
        top_down_middle = self.down_middle(middle, F.interpolate(coarse, scale_factor=2))
        fine = self.down_fine(fine, F.interpolate(top_down_middle, scale_factor=2))
        middle = self.up_middle(middle, top_down_middle, F.max_pool2d(fine, 3, 2, 1))
        return [fine, middle, self.up_coarse(coarse, F.max_pool2d(middle, 3, 2, 1))]


class BiFpnNetwork(nn.Module):
    def __init__(self, backbone: nn.Module, width: int = 64) -> None:
        super().__init__()
        self.backbone = backbone
        self.lateral = nn.ModuleList(
            make_conv_block(nn.Conv2d(channels, width, 1), nn.Identity)
            for channels in backbone.feature_info.channels()
        )
        self.neck = nn.Sequential(*(BiFpnLayer(width) for _ in range(3)))

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.neck(
            [lateral(level) for lateral, level in zip(self.lateral, self.backbone(image), strict=True)]
        )


class PoseResNet(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        upsampling = (
            make_conv_block(nn.ConvTranspose2d(channels, 256, 4, 2, 1)) for channels in (2048, 256, 256)
        )
        self.head = nn.Sequential(*upsampling, nn.Conv2d(256, 17, 1))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.backbone(image)[0])


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()

        def make_double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
            return nn.Sequential(
                *(
                    make_conv_block(nn.Conv2d(channels, out_channels, 3, padding=1))
                    for channels in (in_channels, out_channels)
                )
            )

        self.down = nn.ModuleList(make_double_conv(*pair) for pair in pairwise((3, *widths)))
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(make_double_conv(*pair) for pair in pairwise(widths[::-1]))
        self.classify = nn.Conv2d(widths[0], 2, 1)

    def forward(self, features: Tensor) -> Tensor:
        skip_connections = []
        for level, down in enumerate(self.down):
            skip_connections.append(down(F.max_pool2d(skip_connections[-1], 2) if level else features))
        features = skip_connections.pop()
        for upsample, up in zip(self.upsample, self.up, strict=True):
            features = up(torch.cat([skip_connections.pop(), upsample(features)], dim=1))
        return self.classify(features)


def build_hrnet() -> nn.Module:
    network = timm.create_model(
        "hrnet_w32", features_only=True, feature_location="", out_indices=(1, 2, 3, 4)
    )
    for submodule in network.modules():
        if hasattr(submodule, "zero_init_last"):  # small residual branches, as in a trained network
            nn.init.constant_(getattr(submodule, "bn3", submodule.bn2).weight, 0.2)
    return network


# Name: (the untrained modules, a factory that takes the weights directory).
NETWORKS: dict[str, tuple[str, Callable[[Path | None], nn.Module]]] = {
    "ResNet-18": ("none", lambda weights: load_pretrained("resnet18", weights)),
    "ResNet-50": ("none", lambda weights: load_pretrained("resnet50", weights)),
    "MobileNetV2": ("none", lambda weights: load_pretrained("mobilenetv2", weights)),
    "MobileNetV3": ("none", lambda weights: load_pretrained("mobilenetv3", weights)),
    "EfficientNet-B0+BiFPN": (
        "the neck",
        lambda weights: BiFpnNetwork(load_pretrained("efficientnet", weights, (2, 3, 4))),
    ),
    "HRNet-W32": ("all", lambda _: build_hrnet()),
    "Pose-ResNet-50": ("the head", lambda weights: PoseResNet(load_pretrained("resnet50", weights))),
    "U-Net": ("all", lambda _: UNet()),
}


@torch.no_grad()
def calibrate_untrained_norms(module: nn.Module, frames: Tensor) -> None:
    """Set the statistics of untrained batch norms from `frames`, to keep activations near unit scale."""
    module.eval()
    for submodule in module.modules():
        if isinstance(submodule, nn.BatchNorm2d) and not submodule.running_mean.any():
            submodule.momentum = 1.0
            submodule.train()
    module(frames)
    module.eval()
