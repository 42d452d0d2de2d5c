"""backbone_node: images, camera_info and tf in; features out."""

from functools import partial
from typing import TYPE_CHECKING

from delta_perception.ros.program import NodeProgram
from delta_perception.ros.settings import CameraInputSettings, NodeSettings
from delta_perception.settings import BackboneSettings

if TYPE_CHECKING:
    from delta_perception.ros.node import StageNode


def add_components(node: "StageNode") -> None:
    from delta_perception.ros.backbone_component import BackboneComponent
    from delta_perception.ros.features_output import FeaturesPublisher

    node.components.append(BackboneComponent(node, partial(FeaturesPublisher, node)))


BACKBONE_NODE = NodeProgram(
    "backbone_node", (CameraInputSettings, BackboneSettings, NodeSettings), add_components
)
main = BACKBONE_NODE.run

if __name__ == "__main__":
    main()
