"""ResNet backbones with torchvision's parameter names."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class NormalizeFrames(nn.Module):
    """Normalises uint8 RGB `[camera, row, column, channel]` to `[camera, channel, row, column]`."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, deviation: Sequence[float] = IMAGENET_STD
    ) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(
                name,
                torch.tensor(values, dtype=torch.float32, device="cpu").view(1, 3, 1, 1),
                persistent=False,
            )

    def forward(self, frames: Tensor) -> Tensor:
        return (frames.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.deviation


def build_conv_block(channels: int, output_channels: int) -> nn.Module:
    conv = nn.Conv2d(channels, output_channels, 3, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(output_channels), relu=nn.ReLU()))


def _build_shortcut(channels: int, output_channels: int, stride: int) -> nn.Module:
    if stride == 1 and channels == output_channels:
        return nn.Sequential()
    return nn.Sequential(
        nn.Conv2d(channels, output_channels, 1, stride, bias=False), nn.BatchNorm2d(output_channels)
    )


class BasicBlock(nn.Module):
    EXPANSION = 1

    def __init__(self, channels: int, width: int, stride: int, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.downsample = _build_shortcut(channels, width, stride) if shortcut is None else shortcut

    def forward(self, image: Tensor) -> Tensor:
        shortcut = self.downsample(image)
        image = self.bn1(self.conv1(image)).relu()
        return (self.bn2(self.conv2(image)) + shortcut).relu()


class Bottleneck(nn.Module):
    EXPANSION = 4

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        output_channels = width * self.EXPANSION
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = (
            nn.Conv2d(width, output_channels, 1, bias=False),
            nn.BatchNorm2d(output_channels),
        )
        self.downsample = _build_shortcut(channels, output_channels, stride)

    def forward(self, image: Tensor) -> Tensor:
        shortcut = self.downsample(image)
        image = self.bn1(self.conv1(image)).relu()
        image = self.bn2(self.conv2(image)).relu()
        return (self.bn3(self.conv3(image)) + shortcut).relu()


class ResNet(nn.Module):
    """A ResNet on uint8 RGB `[camera, row, column, 3]`. Stage `i`, from 0, has the stride `4 * 2**i`."""

    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        width: int,
        blocks: Sequence[int],
        normalize: NormalizeFrames,
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.stage_channels = [width * 2**stage * block.EXPANSION for stage in range(len(blocks))]
        input_channels = [width, *self.stage_channels]
        for stage, block_count in enumerate(blocks):
            first_block = block(input_channels[stage], width * 2**stage, 2 if stage else 1)
            other_blocks = (
                block(input_channels[stage + 1], width * 2**stage, 1) for _ in range(block_count - 1)
            )
            self.add_module(f"layer{stage + 1}", nn.Sequential(first_block, *other_blocks))

    def forward_stages(self, frames: Tensor) -> list[Tensor]:
        images = [self.maxpool(self.bn1(self.conv1(self.normalize(frames))).relu())]
        for stage in range(len(self.stage_channels)):
            images.append(self.get_submodule(f"layer{stage + 1}")(images[-1]))
        return images[1:]

    def forward(self, frames: Tensor) -> Tensor:
        return self.forward_stages(frames)[-1]


class ResNet50(ResNet):
    """A bottleneck ResNet that returns features `[camera, 32 * width, row / 32, column / 32]`."""

    def __init__(self, width: int = 64, blocks: Sequence[int] = (3, 4, 6, 3)) -> None:
        super().__init__(Bottleneck, width, blocks, NormalizeFrames())
