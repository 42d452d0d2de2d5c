"""The PerceptionPipeline inside perception_node."""

from collections.abc import Callable, Sequence

from bev_fusion.pipeline import FusionRejectedError, PerceptionPipeline
from bev_fusion.ros.fusion_component import FusionComponent
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneOutput
from delta_perception.cameras import Frame, FrameSet
from delta_perception.ros.node import StageNode
from delta_perception.settings import BackboneSettings


class PipelineProcessor:
    """A FrameSetProcessor that runs both stages, and adds the component that publishes their results."""

    def __init__(self, node: StageNode, camera_names: Sequence[str]) -> None:
        self._pipeline = PerceptionPipeline(
            node.get_settings(BackboneSettings), node.get_settings(FusionSettings), camera_names
        )
        self.backbone = self._pipeline.backbone
        self._fusion = FusionComponent(node, self._pipeline.fusion)
        node.components.append(self._fusion)

    def warm_up(self, frame_set: FrameSet[Frame]) -> None:
        self._pipeline.process(frame_set)

    def process(
        self, frame_set: FrameSet[Frame], is_stale: Callable[[], bool]
    ) -> tuple[BackboneOutput, float]:
        try:
            output = self._pipeline.process(frame_set)
        except FusionRejectedError as error:
            self._fusion.handle_fusion_error(error)
            return error.backbone, error.backbone_s
        self._fusion.publish_result(output.backbone.features, output.result, output.fusion_s, is_stale)
        return output.backbone, output.backbone_s

    def reset(self) -> None:
        self._pipeline.reset()
