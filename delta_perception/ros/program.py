"""A node's entry point: start-up and exit code. Importing this module needs no ROS."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from delta_perception.errors import InputError
from delta_perception.ros.transport.dds_profile import enable_large_message_profile
from delta_perception.runtime import set_up_runtime
from delta_perception.settings import Setting, Settings
from delta_perception.shutdown import StopInterrupt, StopRequest

if TYPE_CHECKING:
    from delta_perception.ros.node import StageNode


def require_ros() -> None:
    if find_spec("rclpy") is None:
        raise InputError(
            "This needs ROS 2, and Python finds no rclpy. Source your ROS installation's setup.bash, or "
            "install the package with its ros extra, on Python 3.12 to 3.14: pip install '.[ros]'."
        )


@dataclass(frozen=True)
class NodeProgram:
    """A node executable. `add_components` runs in configure, and defers slow imports until then."""

    name: str
    settings_classes: tuple[type[Settings], ...]
    add_components: Callable[["StageNode"], None]

    def get_declared_settings(self) -> dict[str, Setting]:
        return {
            setting.name: setting
            for settings_class in self.settings_classes
            for setting in settings_class.get_declared_settings()
        }

    def filter_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        declared = self.get_declared_settings()
        return {name: value for name, value in parameters.items() if name in declared}

    def run(self) -> None:
        stop = StopRequest()
        try:
            require_ros()
            set_up_runtime()
            enable_large_message_profile()
            from delta_perception.ros.node import spin_node

            spin_node(self, stop)
        except StopInterrupt:
            pass
        except InputError as error:
            sys.exit(f"{self.name}: {error}")
