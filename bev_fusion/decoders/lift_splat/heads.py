"""The head types, keyed by the name in a model's config."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.boxes import BoxPostprocessor, build_box_head
from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.decoders.lift_splat.voxels import VoxelPostprocessor, build_voxel_head
from bev_fusion.settings import FusionSettings
from delta_perception.models.lift_splat.config import ModelConfig, create_unsupported_setting_error


class HeadPostprocessor(Protocol):
    def __call__(self, output: Tensor, depth: Tensor, cameras: tuple[int, ...]) -> HeadOutput:
        """Decode a head's output on the model's full grid, for all of its classes.

        output: `[1, channel, row, column]`.
        depth: `[camera, bin, row, column]`, zero for a masked pixel and for an inactive camera.
        cameras: the active cameras' indices in the GridVisibility.
        """


class HeadType(NamedTuple):
    build_network: Callable[[ModelConfig], nn.Module]
    create_postprocessor: Callable[[ModelConfig, GridVisibility, FusionSettings], HeadPostprocessor]


HEAD_TYPES = {
    "boxes": HeadType(build_box_head, BoxPostprocessor),
    "voxels": HeadType(build_voxel_head, VoxelPostprocessor),
}


def get_head_type(config: ModelConfig) -> HeadType:
    if config.head not in HEAD_TYPES:
        raise create_unsupported_setting_error("head", config.head)
    return HEAD_TYPES[config.head]
