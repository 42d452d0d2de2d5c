"""perception_node: runs the backbone and fusion stages in one process, keeping features on the device."""

from functools import partial
from typing import TYPE_CHECKING

from bev_fusion.ros.settings import OutputSettings
from bev_fusion.settings import FusionSettings
from delta_perception.ros.program import NodeProgram
from delta_perception.ros.settings import CameraInputSettings, NodeSettings
from delta_perception.settings import BackboneSettings

if TYPE_CHECKING:
    from delta_perception.ros.node import StageNode


def add_components(node: "StageNode") -> None:
    from bev_fusion.ros.pipeline_processor import PipelineProcessor
    from delta_perception.ros.backbone_component import BackboneComponent

    # Index 0 is upstream of the fusion component, which PipelineProcessor adds.
    node.components.insert(0, BackboneComponent(node, partial(PipelineProcessor, node)))


PERCEPTION_NODE = NodeProgram(
    "perception_node",
    (CameraInputSettings, BackboneSettings, FusionSettings, OutputSettings, NodeSettings),
    add_components,
)
main = PERCEPTION_NODE.run

if __name__ == "__main__":
    main()
