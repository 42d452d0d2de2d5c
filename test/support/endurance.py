"""Measures the resident memory of backbone_node and fusion_node, for tests and benchmarks."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from bev_fusion.outputs.messages import DETECTIONS, OBSTACLES, OCCUPANCY, OUTPUTS, SCAN
from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.transport import qos
from delta_tools.ros.client import open_ros_client
from delta_tools.ros.processes import NodeProcess, get_lock_step_parameter_file
from test.support import graph, rooms
from test.support.tiny_model import write_tiny_model

PERIOD_NS = 33_333_333
READING_COUNT = 10


def measure_resident_mib(frame_set_count: int, device: str) -> Iterator[tuple[int, list[float]]]:
    """Yield READING_COUNT times the frame set count and the [backbone, fusion] resident memory in MiB."""
    with ExitStack() as stack:
        directory, nodes = Path(stack.enter_context(TemporaryDirectory())), []
        client = stack.enter_context(
            open_ros_client("endurance", check=lambda: [node.raise_if_exited() for node in nodes])
        )
        camera = graph.SimulatedCamera(
            client, "front", depth=graph.render_front_depth(rooms.make_box(3, 1, 0.4, 0.5))
        )
        odometry, latest_stamp_ns = graph.OdometryPublisher(client), [0]
        graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION)
        parameters = {
            "model": str(write_tiny_model(directory / "model")),
            "input_size": [64, 64],
            "device": device,
            "image_topics": [camera.topic],
            "depth_topics": [camera.depth_topic],
            "max_depth_m": 5.0,
            "area": [0, 6, -3, 3],
            "blind_radius_m": 2.0,
        }
        for program in (BACKBONE_NODE, FUSION_NODE):
            arguments = directory / program.name, "--params-file", str(get_lock_step_parameter_file())
            nodes.append(
                stack.enter_context(NodeProcess(program, program.filter_parameters(parameters), *arguments))
            )

        def on_grid(grid: object) -> None:
            latest_stamp_ns[0] = get_stamp_ns(grid)

        for topic in (OCCUPANCY, OBSTACLES, SCAN, DETECTIONS):
            callback = on_grid if topic == OCCUPANCY else len
            message_type = get_message_class(OUTPUTS[topic].message_type)
            client.node.create_subscription(message_type, topic, callback, qos.OUTPUT, raw=topic != OCCUPANCY)
        stamp_ns, completed_count, retry_timeout = 0, 0, graph.RetryTimeout(client)
        while completed_count < frame_set_count:
            stamp_ns += PERIOD_NS
            odometry.pose["x"] += 0.01
            odometry.publish_sample(stamp_ns)
            camera.publish_sample(stamp_ns)
            try:
                has_grid = retry_timeout.wait_until(lambda: latest_stamp_ns[0] == stamp_ns)  # noqa: B023
            except AssertionError as error:
                logs = "".join(node.read_output()[-2000:] for node in nodes)
                raise SystemExit(
                    f"The nodes stopped responding after {completed_count} frame sets.\n{logs}"
                ) from error
            if has_grid:
                completed_count += 1
                if completed_count % (frame_set_count // READING_COUNT) == 0:
                    yield completed_count, [node.read_resident_bytes() / 2**20 for node in nodes]
