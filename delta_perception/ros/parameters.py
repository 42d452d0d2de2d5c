"""Declares settings as ROS parameters, and reads them back."""

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node

from delta_perception.errors import InputError
from delta_perception.settings import Setting, Settings, format_suggestion

BUILT_IN_PARAMETERS = ("use_sim_time", "start_type_description_service")


def declare_settings(node: Node, settings: dict[str, Setting]) -> None:
    """Declare `settings` on `node`, and raise InputError for an unknown parameter.

    `node` must have declared its overrides automatically, which is what exposes misspelt names.
    """
    for name in node.get_parameters_by_prefix(""):
        if name in settings:
            node.undeclare_parameter(name)
        elif name not in BUILT_IN_PARAMETERS:
            raise InputError(f"Unknown parameter {name!r}. {format_suggestion(name, list(settings))}")
    for setting in settings.values():
        # The settings check the type themselves, and accept 2 where ROS would require 2.0.
        descriptor = ParameterDescriptor(description=setting.description, dynamic_typing=True)
        node.declare_parameter(
            setting.name, list(setting.default) if setting.is_list else setting.default, descriptor
        )


def read_settings[SettingsT: Settings](node: Node, settings_class: type[SettingsT]) -> SettingsT:
    values = {
        setting.name: node.get_parameter_or(setting.name).value
        for setting in settings_class.get_declared_settings()
    }
    # ROS reads [] as None.
    return settings_class(**{name: value for name, value in values.items() if value is not None})
