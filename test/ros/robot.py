"""A simulated robot with both nodes running, and fault injection on the link between them."""

import time
from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from bev_fusion.outputs.messages import DETECTIONS, OBSTACLES, OCCUPANCY, SCAN
from bev_fusion.ros.fusion_node import FUSION_NODE
from bev_fusion.settings import FusionSettings
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.interfaces import load_typestore
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.features_message import FEATURES_TYPE
from delta_perception.ros.transport import qos
from delta_tools.ros.client import open_ros_client
from delta_tools.ros.processes import NodeProcess
from test.support import graph, rooms

PERIOD_NS = 100_000_000
BOX_POSITION, FLOOR_POSITION = (3.0, 1.0), (2.2, 0.4)
# Far in the past, so that an unknown grid's wall-clock stamp never equals an image's.
FIRST_STAMP_NS = 1_600_000_000 * 10**9


class SimulatedRobot(ExitStack):
    """`front` has depth and is best effort; `rear` sends JPEG. They are stamped as a 10 Hz bag would be."""

    def __init__(self, log_directory, **parameters):
        super().__init__()
        self._log_directory, self.nodes, self.stamp_ns = log_directory, {}, FIRST_STAMP_NS
        self.client = client = self.enter_context(
            open_ros_client(
                "robot", "/robot", lambda: [node.raise_if_exited() for node in self.nodes.values()]
            )
        )
        depth = graph.render_front_depth(rooms.make_box(*BOX_POSITION, 0.4, 0.5))
        self.front = graph.SimulatedCamera(client, "front", reliable=False, depth=depth)
        self.rear = graph.SimulatedCamera(client, "rear", compressed=True)
        self.cameras, self._odometry = [self.front, self.rear], graph.OdometryPublisher(client)
        graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION, rear=graph.BACKWARD_ROTATION)
        self.outputs, self.diagnostics = (
            graph.collect_outputs(client, "/robot"),
            graph.collect_diagnostics(client),
        )
        self.grids = self.outputs[OCCUPANCY]
        self._parameters = parameters | {
            "image_topics": [camera.topic for camera in self.cameras],
            "depth_topics": [camera.depth_topic for camera in self.cameras],
            "area": [-8, 8, -4, 4],
            "blind_radius_m": 2.0,
        }
        self.link_filter, self._retry_timeout = forward_message, graph.RetryTimeout(client)
        self.forwarded_stamps = defaultdict(set)  # by camera: the stamps of the forwarded features
        features_type = get_message_class(FEATURES_TYPE)
        self._features_publisher = client.node.create_publisher(features_type, "features", qos.FEATURES)
        client.node.create_subscription(features_type, "sent", self._relay_features, qos.FEATURES, raw=True)
        self.start_node(BACKBONE_NODE)
        self.start_node(FUSION_NODE)
        graph.wait_until(client, lambda: all("Active." in node.read_output() for node in self.nodes.values()))

    def start_node(self, program):
        arguments = ["-r", "__ns:=/robot", "-r", "backbone_node:features:=sent"]
        log = self._log_directory / f"{program.name}-{time.monotonic_ns()}.log"
        self.nodes[program] = self.enter_context(
            NodeProcess(program, program.filter_parameters(self._parameters), log, *arguments)
        )

    def kill_node(self, program):
        process = self.nodes.pop(program).process
        process.kill()
        process.wait()

    def publish_frame_set(self, cameras=None):
        self.stamp_ns += PERIOD_NS
        for source in (self._odometry, *(self.cameras if cameras is None else cameras)):
            source.publish_sample(self.stamp_ns)

    def request_grid(self, cameras=None):
        """Publish one frame set. Return its grid, or None if the retry timeout expires first."""
        start_index = len(self.grids)
        self.publish_frame_set(cameras)

        def find_grid():
            return next(
                (grid for grid in self.grids[start_index:] if get_stamp_ns(grid) == self.stamp_ns), None
            )

        self._retry_timeout.wait_until(find_grid)
        return find_grid()

    def publish_frames_until(self, condition, cameras=None):
        """Publish frame sets until `condition(grid)` is true, and return that grid."""
        deadline = time.monotonic() + graph.TIMEOUT_S
        while not ((grid := self.request_grid(cameras)) and condition(grid)):
            assert time.monotonic() < deadline, f"the condition is false after {graph.TIMEOUT_S} s"
        return grid

    def publish_until(self, condition):
        """Publish frame sets that are not expected to produce grids, until `condition()` is true."""
        deadline = time.monotonic() + graph.TIMEOUT_S
        while not self.client.wait_until(condition, PERIOD_NS / 1e9):
            assert time.monotonic() < deadline, f"the condition is false after {graph.TIMEOUT_S} s"
            self.publish_frame_set()

    def wait_for_grids(self, grid_count, cameras=None):
        """Publish frame sets until `grid_count` of them have produced a grid."""
        for _ in range(grid_count):
            self.publish_frames_until(lambda _: True, cameras)

    def clear_faults(self):
        self.link_filter, self.front.fixed_image, self.rear.fixed_image = forward_message, None, None
        self.publish_frames_until(lambda grid: is_floor_free(grid) and has_rear_obstacle(grid))

    def get_status(self, name):
        """Return the level and message of the diagnostic status `name`."""
        status = self.diagnostics.get(f"robot/{name}")
        return (ord(status.level), status.message) if status else (None, "")

    def get_diagnostic_value(self, name, key):
        status = self.diagnostics.get(f"robot/{name}")
        return float(next(pair.value for pair in status.values if pair.key == key)) if status else 0.0

    def assert_no_stale_or_false_free_output(self):
        """Check all outputs since the previous call, then clear them."""
        max_age_ns = FusionSettings.max_age_s * 1e9

        def has_recent_features(camera, message):
            return any(
                abs(get_stamp_ns(message) - stamp_ns) <= max_age_ns
                for stamp_ns in self.forwarded_stamps[camera]
            )

        for grid in self.grids:
            cells = graph.get_cells(grid)
            behind, ahead = np.hsplit(cells, 2)
            assert graph.get_cell(grid, *BOX_POSITION) != 0
            assert graph.get_cell(grid, 3.6, 1.2) != 0  # occluded by the box
            assert not (behind == 0).any()
            assert (ahead == -1).all() or has_recent_features("front", grid)
            assert (behind == -1).all() or has_recent_features("rear", grid)
        assert all(has_recent_features("front", scan) for scan in self.outputs[SCAN])
        for topic in (OBSTACLES, DETECTIONS):
            assert (
                set(graph.get_stamps(self.outputs[topic]))
                <= self.forwarded_stamps["front"] | self.forwarded_stamps["rear"]
            )
        for messages in self.outputs.values():
            messages.clear()

    def _relay_features(self, data):
        for payload in self.link_filter(data):
            message = load_typestore().deserialize_cdr(payload, FEATURES_TYPE)
            if message.health not in (message.COVERED, message.FROZEN):
                self.forwarded_stamps[message.camera.name].add(get_stamp_ns(message))
            self._features_publisher.publish(payload)


def forward_message(data):
    return [data]


def is_floor_free(grid):
    return graph.get_cell(grid, *FLOOR_POSITION) == 0


def has_rear_obstacle(grid):
    """Return whether the rear half has an occupied cell. The tiny model detects a person in every image."""
    return (np.hsplit(graph.get_cells(grid), 2)[0] == 100).any()
