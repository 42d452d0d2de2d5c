"""A ResNet, a feature pyramid, and one convolution for depth and context."""

from torch import Tensor, nn
from torch.nn import functional as F

from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.resnet import BasicBlock, Bottleneck, NormalizeFrames, ResNet


class ImageNetwork(nn.Module):
    """Maps uint8 `[camera, row, column, 3]` to depth logits and context, `[camera, channel, row, column]`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        block = Bottleneck if config.block == "bottleneck" else BasicBlock
        normalize = NormalizeFrames(config.mean, config.deviation)
        self.trunk = ResNet(block, config.trunk_width, config.trunk_blocks, normalize)
        self._first_stage = (config.stride // 4).bit_length() - 1
        width = config.neck_channels
        self.laterals = nn.ModuleList(
            nn.Conv2d(channels, width, 1) for channels in self.trunk.stage_channels[self._first_stage :]
        )
        self.smooth = nn.Conv2d(width, width, 3, padding=1)
        self.lift = nn.Conv2d(width, config.depth_bins + config.context_channels, 1)

    def forward(self, frames: Tensor) -> Tensor:
        stages = self.trunk.forward_stages(frames)[self._first_stage :]
        merged = self.laterals[-1](stages[-1])
        for level in reversed(range(len(stages) - 1)):
            merged = F.interpolate(merged, stages[level].shape[2:]) + self.laterals[level](stages[level])
        output: Tensor = self.lift(self.smooth(merged))
        return output


def split_depth_and_context(output: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Split `output` into depth `[camera, bin, row, column]` and context `[camera, row, column, channel]`."""
    pixels = output.permute(0, 2, 3, 1)
    return pixels[..., :bins].softmax(-1).permute(0, 3, 1, 2), pixels[..., bins:]
