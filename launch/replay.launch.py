"""Replay a bag through the nodes: ros2 launch delta_perception replay.launch.py bag:=DIRECTORY"""

import subprocess
from pathlib import Path
from typing import Any

from launch import LaunchContext, LaunchDescription
from launch.actions import ExecuteProcess
from launch_ros.substitutions import ExecutableInPackage

from delta_perception.errors import InputError
from delta_tools.ros.launching import (
    build_launch_description,
    build_node_actions,
    get_argument,
    get_boolean_argument,
    on_process_exit,
)
from delta_tools.ros.processes import get_lock_step_parameter_file


def build_replay_actions(context: LaunchContext) -> list[Any]:
    # In a separate process: `ros2 launch` runs on the system's Python, which may lack the dependencies.
    program = ExecutableInPackage(executable="delta-perception", package="delta_perception").perform(context)
    command = [program, "play", str(Path(get_argument(context, "bag")).expanduser().absolute())]
    command += [f"--rig={rig}"] if (rig := get_argument(context, "rig")) else []
    if not get_argument(context, "image_topics"):
        listing = subprocess.run([*command, "--list"], capture_output=True, text=True, check=False)
        if listing.returncode:
            raise InputError(listing.stderr.strip())
        topics = listing.stdout.split()
        context.launch_configurations["image_topics"] = ",".join(topics[::2])
        context.launch_configurations["depth_topics"] = get_argument(context, "depth_topics") or ",".join(
            topics[1::2]
        )
    lock_step = get_boolean_argument(context, "lock_step")
    command += [f"--namespace={get_argument(context, 'namespace')}"]
    command += [] if lock_step else ["--no-lock-step", f"--rate={get_argument(context, 'rate')}"]
    return [
        *build_node_actions(context, [get_lock_step_parameter_file()] if lock_step else []),
        ExecuteProcess(cmd=command, name="bag_player", output="screen", on_exit=on_process_exit),
    ]


def generate_launch_description() -> LaunchDescription:
    return build_launch_description(
        build_replay_actions,
        bag=(None, "A rosbag2 directory, or an .mcap or .db3 file."),
        lock_step=("true", "Wait for each frame set's grid, so that none is dropped."),
        rate=("1.0", "Without lock_step: the playback speed factor."),
    )
