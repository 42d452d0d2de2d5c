"""fusion_node: subscribes to features, and publishes grids, detections and markers."""

from typing import TYPE_CHECKING

from bev_fusion.ros.settings import FeaturesInputSettings, OutputSettings
from bev_fusion.settings import FusionSettings
from delta_perception.ros.program import NodeProgram
from delta_perception.ros.settings import NodeSettings

if TYPE_CHECKING:
    from delta_perception.ros.node import StageNode


def add_components(node: "StageNode") -> None:
    from bev_fusion.fusion_stage import FusionStage
    from bev_fusion.ros.features_input import FeaturesSubscriber
    from bev_fusion.ros.fusion_component import FusionComponent

    stage = FusionStage(node.get_settings(FusionSettings))
    fusion = FusionComponent(node, stage)
    node.components += [FeaturesSubscriber(node, stage, fusion), fusion]


FUSION_NODE = NodeProgram(
    "fusion_node", (FeaturesInputSettings, FusionSettings, OutputSettings, NodeSettings), add_components
)
main = FUSION_NODE.run

if __name__ == "__main__":
    main()
