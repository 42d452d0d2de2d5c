"""The settings specific to nodes that run the fusion stage. Does not import ROS."""

from dataclasses import dataclass

from delta_perception.ros.settings import validate_reliability
from delta_perception.settings import Settings, declare_setting


@dataclass(frozen=True)
class OutputSettings(Settings):
    grid_in_odom: bool = declare_setting(
        False, "Publish bev/occupancy and bev/detection_map in the odometry's frame, along its axes."
    )


@dataclass(frozen=True)
class FeaturesInputSettings(Settings):
    features_reliability: str = declare_setting(
        "auto", "The QoS for features: reliable, best_effort, or auto, which follows the publishers."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_reliability("features_reliability", self.features_reliability)
