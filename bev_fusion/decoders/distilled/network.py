"""A small U-Net over the pooled grid."""

from torch import Tensor, nn
from torch.nn import functional as F

from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.resnet import BasicBlock, build_conv_block

GRID_MULTIPLE = 4  # of the row and column counts, because the network downsamples by 2 twice
# The output channels: a centre logit for each class, an obstacle logit, and then these.
BOX_CHANNELS = {"offset": 2, "log_size": 3, "double_yaw": 2}


class DistilledBevNetwork(nn.Module):
    """A U-Net from the pooled grid to class logits and boxes, both `[batch, channel, row, column]`.

    Box offsets are in cells, and yaw is encoded as its cosine and sine.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, coarse_width = config.bev_channels
        self.fine = build_conv_block(config.context_channels, width)
        self.medium = BasicBlock(width, width, 2)
        self.coarse = nn.Sequential(BasicBlock(width, coarse_width, 2), build_conv_block(coarse_width, width))
        self.join_medium = build_conv_block(width, width)
        self.join_fine = build_conv_block(width, config.bev_output_channels)
        self.head = nn.Conv2d(
            config.bev_output_channels, len(config.classes) + 1 + sum(BOX_CHANNELS.values()), 1
        )

    def forward(self, pooled: Tensor) -> Tensor:
        fine = self.fine(pooled)
        medium = self.medium(fine)
        medium = self.join_medium(medium + F.interpolate(self.coarse(medium), scale_factor=2))
        output: Tensor = self.head(self.join_fine(fine + F.interpolate(medium, scale_factor=2)))
        return output
