"""A residual encoder over the pooled grid, a neck that upsamples to full resolution, and a head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bev_fusion.decoders.lift_splat.heads import get_head_type
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.resnet import BasicBlock, build_conv_block


class BevNetwork(nn.Module):
    """Maps the pooled grid to the head's output. Both are `[batch, channel, row, column]`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths, output_channels = config.bev_channels, config.bev_output_channels
        self.stages = nn.ModuleList(
            nn.Sequential(
                BasicBlock(channels, width, 2, nn.Conv2d(channels, width, 3, 2, 1)),
                BasicBlock(width, width, 1),
            )
            for channels, width in zip((config.context_channels, *widths), widths, strict=False)
        )
        self.join = nn.Sequential(
            build_conv_block(widths[0] + widths[-1], 2 * output_channels),
            build_conv_block(2 * output_channels, 2 * output_channels),
        )
        self.refine = build_conv_block(2 * output_channels, output_channels)
        self.project = nn.Conv2d(output_channels, output_channels, 1)
        self.head = get_head_type(config).build_network(config)

    def forward(self, pooled: Tensor) -> Tensor:
        feature_maps = [pooled]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        joined = self.join(
            torch.cat([feature_maps[1], _upsample_features(feature_maps[-1], feature_maps[1])], 1)
        )
        output: Tensor = self.head(self.project(self.refine(_upsample_features(joined, pooled))))
        return output


def _upsample_features(feature_map: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(feature_map, reference.shape[2:], mode="bilinear", align_corners=True)
