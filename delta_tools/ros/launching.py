"""The two launch files' shared code. Every setting is a launch argument for the nodes that declare it.

`ros2 launch` runs on the system's Python, so this module imports nothing from requirements.txt.
"""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import yaml
from launch.actions import DeclareLaunchArgument, OpaqueFunction, SetEnvironmentVariable, Shutdown
from launch.conditions import IfCondition
from launch.launch_context import LaunchContext
from launch.launch_description import LaunchDescription
from launch.logging import launch_config
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.errors import InputError
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.transport.dds_profile import get_large_message_environment
from delta_perception.settings import Setting, format_suggestion
from delta_perception.shared_files import get_share_directory
from delta_tools.ros.perception_node import PERCEPTION_NODE
from delta_tools.ros.processes import get_parameter_file


def build_launch_description(
    build_actions: Callable[[LaunchContext], list[Any]], **extra_arguments: tuple[str | None, str]
) -> Any:
    """Declare the launch arguments, and run `build_actions` once they are resolved.

    `extra_arguments` maps each argument specific to the launch file to its default and description.
    """
    arguments = extra_arguments | {
        "params_file": (str(get_parameter_file()), "The nodes' parameter file."),
        "namespace": ("", "The nodes' namespace."),
        "use_sim_time": ("false", "Use the time from /clock."),
        "single_process": ("false", "Run perception_node instead of the two nodes."),
        "rviz": ("false", "Open RViz."),
        **{
            name: ("", setting.description)
            for name, setting in (
                BACKBONE_NODE.get_declared_settings() | FUSION_NODE.get_declared_settings()
            ).items()
        },
    }
    return LaunchDescription(
        [
            OpaqueFunction(function=_reject_unknown_arguments, args=[list(arguments)]),
            *(
                DeclareLaunchArgument(name, default_value=default, description=description)
                for name, (default, description) in arguments.items()
            ),
            *(SetEnvironmentVariable(name, value) for name, value in get_large_message_environment().items()),
            OpaqueFunction(function=build_actions),
        ]
    )


def _reject_unknown_arguments(context: LaunchContext, known_names: list[str]) -> None:
    """Raise InputError for a command-line argument that is not in `known_names`.

    Skip the check if another launch file includes this one, since the command line is then that file's.
    """
    if Path(context.locals.current_launch_file_path).name in (Path(token).name for token in sys.argv):
        for name in (argument.partition(":=")[0] for argument in context.argv):
            if name not in known_names:
                raise InputError(f"Unknown launch argument {name!r}. {format_suggestion(name, known_names)}")


def get_argument(context: LaunchContext, name: str) -> str:
    return str(LaunchConfiguration(name).perform(context))


def get_boolean_argument(context: LaunchContext, name: str) -> bool:
    return bool(IfCondition(LaunchConfiguration(name)).evaluate(context))


def build_node_actions(context: LaunchContext, extra_parameter_files: Sequence[Path] = ()) -> list[Any]:
    """Return the actions that start the nodes, and RViz if `rviz` is true."""
    parameter_file = Path(get_argument(context, "params_file")).expanduser()
    if not parameter_file.is_file():  # launch_ros would only warn, and run with the defaults
        raise InputError(f"There is no parameter file {parameter_file}. Check params_file.")
    programs = [BACKBONE_NODE, FUSION_NODE]
    if get_boolean_argument(context, "single_process"):
        programs, parameter_file = [PERCEPTION_NODE], _write_single_process_parameters(parameter_file)
    common_options = {"namespace": get_argument(context, "namespace"), "output": "screen"}
    actions = []
    for program in programs:
        overrides = {"use_sim_time": True} if get_boolean_argument(context, "use_sim_time") else {}
        for name, setting in program.get_declared_settings().items():
            if text := get_argument(context, name):
                overrides[name] = _parse_parameter_value(setting, text)
        parameters = [str(parameter_file), *map(str, extra_parameter_files), overrides]
        actions.append(
            Node(
                package="delta_perception",
                executable=program.name,
                name=program.name,
                parameters=parameters,
                on_exit=on_process_exit,
                **common_options,
            )
        )
    if get_boolean_argument(context, "rviz"):
        arguments = ["-d", str(get_share_directory() / "config/perception.rviz")]
        arguments += ["-f", frame] if (frame := get_argument(context, "frame")) else []
        actions.append(Node(package="rviz2", executable="rviz2", arguments=arguments, **common_options))
    return actions


def _write_single_process_parameters(parameter_file: Path) -> Path:
    """Return a copy of `parameter_file` with both nodes' sections renamed to perception_node.

    ROS merges sections of the same name.
    """
    section_pattern = rb"\b(backbone|fusion)_node(?=['\"]?\s*:)"
    with NamedTemporaryFile(suffix=".yaml", dir=launch_config.log_dir, delete=False) as copy:
        copy.write(re.sub(section_pattern, b"perception_node", parameter_file.read_bytes()))
    return Path(copy.name)


def on_process_exit(event: Any, context: LaunchContext) -> Any:
    """Shut the launch down when a process exits, and fail it if the exit code is non-zero."""
    if context.is_shutdown:
        return None
    if event.returncode:
        raise InputError(f"{event.process_name} failed. See its message above for the cause.")
    return Shutdown(reason=f"{event.process_name} has ended")


def _parse_parameter_value(setting: Setting, text: str) -> Any:
    """Parse `text` as a value of `setting`. A list has optional brackets, and commas or spaces."""
    if setting.is_list:
        items = text.strip("[] ").split("," if "," in text or setting.name == "classes" else None)
        values = [item.strip(" '\"") if setting.value_type is str else _parse_number(item) for item in items]
        return ParameterValue(list(setting.validate_value(values)), value_type=list[setting.value_type])  # type: ignore[name-defined]
    if setting.value_type is str:
        return ParameterValue(text, value_type=str)
    return setting.validate_value(yaml.safe_load(text) if setting.value_type is bool else _parse_number(text))


def _parse_number(text: str) -> Any:
    """Parse `text` as a number, or return it unchanged so that the setting rejects it by name."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text
