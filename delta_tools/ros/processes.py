"""Runs nodes as child processes, without `ros2 launch`. Needs no ROS."""

import json
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from delta_perception.errors import InputError
from delta_perception.ros.program import NodeProgram
from delta_perception.shared_files import get_share_directory
from delta_tools.worker_process import ChildProcess, build_module_command

STOP_TIMEOUT_S = 30


def get_parameter_file() -> Path:
    return get_share_directory() / "config/perception.yaml"


def get_lock_step_parameter_file() -> Path:
    return get_share_directory() / "config/lock_step.yaml"


class NodeProcess(ChildProcess):
    """Runs `program` as a child process, and writes its output to `log`.

    `ros_arguments` override the shipped parameter file, and `parameters` override both. `prefix` is a command
    that wraps the node, as in launch.
    """

    def __init__(
        self,
        program: NodeProgram,
        parameters: Mapping[str, Any],
        log: Path,
        *ros_arguments: str,
        prefix: Sequence[str] = (),
    ) -> None:
        self.name, self.log_path = program.name, log
        command = [*prefix, *build_module_command(program.add_components.__module__), "--ros-args"]
        command += ["--params-file", str(get_parameter_file()), *ros_arguments]
        for name, value in parameters.items():
            command += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
        super().__init__(command, stop_timeout_s=STOP_TIMEOUT_S, log=log)

    def read_resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

    def raise_if_exited(self) -> None:
        if (exit_code := self.process.poll()) is not None:
            raise InputError(f"{self.name} exited with code {exit_code}:\n{self.read_output().strip()}")
