"""Measures the latency from the last image's publish call to the grid's arrival, through real nodes.

python -m benchmark.nodes.latency DATA [--cameras 1 6 12 24] [--single-process] [--jpeg]
"""

import argparse
import json
import multiprocessing
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from nav_msgs.msg import OccupancyGrid

from benchmark.nodes.drivers import CameraDriver, build_camera_ring, load_plaza_clip
from bev_fusion.outputs.messages import OCCUPANCY
from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.program import NodeProgram
from delta_perception.ros.transport import qos
from delta_perception.runtime import set_up_runtime
from delta_perception.settings import BackboneSettings
from delta_tools.ros.client import open_ros_client
from delta_tools.ros.environment import build_isolated_environment
from delta_tools.ros.perception_node import PERCEPTION_NODE
from delta_tools.ros.processes import NodeProcess

START_TIMEOUT_S = 600
MAX_FIRST_GRID_ATTEMPTS = 60
WARM_UP_SETS = 15
TABLE_HEADER = (
    "| Cameras | Input | Nodes | Lost | Median, ms | 99th percentile | Publish call | Backbone | Fusion "
    "| Work | RAM, MiB | GPU, MiB |"
)


@dataclass(frozen=True)
class LatencyConfig:
    camera_count: int = 6
    single_process: bool = False
    jpeg: bool = False
    cameras_per_driver: int = 6
    cameras_per_backbone: int = 64


class LatencyBenchmark:
    """The nodes and drivers of one configuration, in a separate ROS domain."""

    def __init__(
        self,
        stack: ExitStack,
        config: LatencyConfig,
        data_directory: Path,
        clip: list[bytes],
        **parameters: Any,
    ) -> None:
        self.config, self._environment = config, build_isolated_environment()
        os.environ.update(self._environment)
        directory = Path(stack.enter_context(TemporaryDirectory()))
        topics = [f"/c{index}/image_raw{'/compressed' * config.jpeg}" for index in range(config.camera_count)]
        cameras, self.nodes = build_camera_ring(data_directory, topics), {}

        def start_node(program: NodeProgram, name: str, node_cameras: list[dict[str, Any]]) -> None:
            rig = directory / f"{name}.json"
            rig.write_text(json.dumps({"cameras": node_cameras}))
            arguments = (
                program.filter_parameters(parameters | {"rig": str(rig)}),
                directory / name,
                "-r",
                f"__node:={name}",
            )
            self.nodes[name] = stack.enter_context(NodeProcess(program, *arguments))

        if config.single_process:
            start_node(PERCEPTION_NODE, "perception", cameras)
        else:
            for offset in range(0, len(cameras), config.cameras_per_backbone):
                start_node(
                    BACKBONE_NODE, f"backbone{offset}", cameras[offset : offset + config.cameras_per_backbone]
                )
            start_node(FUSION_NODE, "fusion", cameras)
        start_indices = [(topic, index * len(clip) // len(topics)) for index, topic in enumerate(topics)]
        self._drivers = []
        for offset in range(0, len(topics), config.cameras_per_driver):
            self._drivers.append(
                CameraDriver(clip, dict(start_indices[offset : offset + config.cameras_per_driver]))
            )
            stack.callback(self._drivers[-1].close)

    def connect_drivers(self, stack: ExitStack) -> None:
        os.environ.update(self._environment)
        client = stack.enter_context(
            open_ros_client("latency", check=lambda: [node.raise_if_exited() for node in self.nodes.values()])
        )
        self._client, self._arrival_times_ns, self._diagnostic_values = client, {}, {}
        client.node.create_subscription(OccupancyGrid, OCCUPANCY, self._on_grid, qos.OUTPUT)
        client.node.create_subscription(
            DiagnosticArray, "/diagnostics", self._on_diagnostics, qos.DIAGNOSTICS
        )
        client.wait_until(lambda: all(client.is_active(f"/{name}") for name in self.nodes), START_TIMEOUT_S)
        if not all(self._query_drivers(None)):
            raise SystemExit("The drivers did not connect to the nodes.")
        success_count = 0
        for _ in range(MAX_FIRST_GRID_ATTEMPTS):
            self._query_drivers([stamp_ns := time.time_ns()])
            success_count = (
                success_count + 1 if client.wait_until(lambda: stamp_ns in self._arrival_times_ns, 1.0) else 0
            )
            if success_count > len(self.nodes):  # the fusion reconfigures its geometry per backbone
                return
        raise SystemExit("No grid arrived within a second of its images.")

    def measure_latency(self, frame_set_count: int, rate_hz: float) -> str:
        stamps = time.time_ns() + (np.arange(1, WARM_UP_SETS + frame_set_count + 1) * 1e9 / rate_hz).astype(
            np.int64
        )
        call_times_ns = np.array(self._query_drivers(stamps.tolist()))[:, WARM_UP_SETS:]
        stamps = stamps[WARM_UP_SETS:].tolist()
        self._client.wait_until(lambda: stamps[-1] in self._arrival_times_ns, 0.3)
        self.intervals_ns = [
            (call_ns, self._arrival_times_ns[stamp])
            for stamp, call_ns in zip(stamps, call_times_ns[..., 0].max(0), strict=True)
            if stamp in self._arrival_times_ns
        ]
        latencies_ms = [(arrival_ns - call_ns) / 1e6 for call_ns, arrival_ns in self.intervals_ns]
        metrics = (
            *np.percentile(latencies_ms or [np.nan], [50, 99]),
            np.median(np.diff(call_times_ns)) / 1e6,
            *(
                float(self._diagnostic_values.get(key, "nan"))
                for key in ("frame_set_ms", "grid_ms", "work_share")
            ),
        )
        cells = (
            self.config.camera_count,
            "JPEG" if self.config.jpeg else "bgr8",
            len(self.nodes),
            f"{frame_set_count - len(latencies_ms)} of {frame_set_count}",
            *(f"{metric:.2f}" for metric in metrics),
            sum(node.read_resident_bytes() for node in self.nodes.values()) >> 20,
            self._diagnostic_values.get("gpu_mib", ""),
        )
        return f"| {' | '.join(map(str, cells))} |"

    def _query_drivers(self, request: list[int] | None) -> list[Any]:
        for driver in self._drivers:
            driver.pipe.send(request)
        while not all(driver.pipe.poll() for driver in self._drivers):
            self._client.sleep(0.05)
        return [driver.pipe.recv() for driver in self._drivers]

    def _on_grid(self, grid: OccupancyGrid) -> None:
        self._arrival_times_ns[get_stamp_ns(grid)] = time.time_ns()

    def _on_diagnostics(self, report: DiagnosticArray) -> None:
        self._diagnostic_values |= {
            pair.key: pair.value for status in report.status for pair in status.values
        }


def print_row(config: LatencyConfig, clip: list[bytes], options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        benchmark = LatencyBenchmark(
            stack, config, options.data, clip, model=options.model, input_size=options.input_size
        )
        benchmark.connect_drivers(stack)
        print(benchmark.measure_latency(options.sets, options.rate), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains plaza")
    parser.add_argument("--cameras", type=int, nargs="+", default=[6])
    parser.add_argument("--single-process", action="store_true", help="run perception_node")
    parser.add_argument("--jpeg", action="store_true", help="send JPEG, not bgr8")
    parser.add_argument("--cameras-per-driver", type=int, default=LatencyConfig.cameras_per_driver)
    parser.add_argument("--cameras-per-backbone", type=int, default=LatencyConfig.cameras_per_backbone)
    parser.add_argument("--sets", type=int, default=600)
    parser.add_argument("--rate", type=float, default=30.0)
    parser.add_argument("--clip-frames", type=int, default=600, help="each takes 4 MB of memory")
    parser.add_argument("--input-size", type=int, nargs=2, default=[576, 1024])
    parser.add_argument("--model", default=os.environ.get("DELTA_PERCEPTION_MODEL", BackboneSettings.model))
    options = parser.parse_args()
    set_up_runtime()
    clip = load_plaza_clip(options.data, options.clip_frames, options.jpeg)
    print(TABLE_HEADER, flush=True)
    for camera_count in options.cameras:
        config = LatencyConfig(
            camera_count,
            options.single_process,
            options.jpeg,
            options.cameras_per_driver,
            options.cameras_per_backbone,
        )
        # The drivers are forked, and DDS does not work in the fork of a process that has used it.
        process = multiprocessing.get_context("fork").Process(target=print_row, args=(config, clip, options))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
