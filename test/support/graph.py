"""The peers of a node under test: simulated cameras, subscribers and service clients."""

import time

import cv2
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParameters
from rclpy.duration import Duration
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from tf2_msgs.msg import TFMessage

from bev_fusion.outputs.messages import OUTPUTS
from delta_perception.cameras import Intrinsics
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.interfaces import build_header_fields, build_pose_fields
from delta_perception.ros.conversion import build_ros_message, get_message_class
from delta_perception.ros.transport import qos
from test.support import rooms
from test.support.scenes import make_camera

TIMEOUT_S = 600
MIN_RETRY_TIMEOUT_S, MAX_RETRY_TIMEOUT_S = 0.3, 20.0
WIDTH, HEIGHT = 192, 128
INTRINSICS = Intrinsics(WIDTH, HEIGHT, 150.0, 150.0, WIDTH / 2, HEIGHT / 2)
# Optical frames that look along +x and -x, 30 degrees down.
FORWARD_ROTATION = {"x": -0.6123724, "y": 0.6123724, "z": -0.3535534, "w": 0.3535534}
BACKWARD_ROTATION = {"x": -0.6123724, "y": -0.6123724, "z": 0.3535534, "w": 0.3535534}


def wait_until(client, condition, timeout_s=TIMEOUT_S):
    assert client.wait_until(condition, timeout_s), f"the condition is false after {timeout_s} s"


class RetryTimeout:
    """The time to wait for a response to an input that a node may drop.

    It doubles after each miss, so that it eventually exceeds the node's latency under any load.
    """

    def __init__(self, client):
        self._client, self._timeout_s, self._missed_s = client, MIN_RETRY_TIMEOUT_S, 0.0

    def wait_until(self, condition):
        """Return whether `condition` became true. Fail when consecutive misses add up to TIMEOUT_S."""
        start_s = time.monotonic()
        if self._client.wait_until(condition, self._timeout_s):
            self._timeout_s, self._missed_s = max(MIN_RETRY_TIMEOUT_S, 3 * (time.monotonic() - start_s)), 0.0
            return True
        self._missed_s += self._timeout_s
        assert self._missed_s < TIMEOUT_S, f"no response within {self._missed_s:.0f} s"
        self._timeout_s = min(2 * self._timeout_s, MAX_RETRY_TIMEOUT_S)
        return False


def wait_for_delivery(client, publisher):
    """Wait until `publisher` has a subscription and all its messages are acknowledged."""
    wait_until(client, publisher.get_subscription_count)
    wait_until(client, lambda: publisher.wait_for_all_acked(Duration(seconds=0.05)))


def collect_messages(client, message_type, topic):
    messages = []
    client.node.create_subscription(message_type, topic, messages.append, qos.build_profile(1000))
    return messages


def collect_outputs(client, namespace=""):
    return {
        topic: collect_messages(client, get_message_class(output.message_type), f"{namespace}/{topic}")
        for topic, output in OUTPUTS.items()
    }


def get_stamps(messages):
    return [get_stamp_ns(message) for message in messages]


def collect_diagnostics(client):
    """Return a dictionary that is updated with the latest status of each name."""
    latest = {}
    client.node.create_subscription(
        DiagnosticArray,
        "/diagnostics",
        lambda array: latest.update({status.name: status for status in array.status}),
        10,
    )
    return latest


def call_service(client, service_type, name, request, probe_request):
    """Return the response to `request`, which is sent once.

    A server drops its responses until it has discovered the client. So `probe_request`, which must have no
    effect, is repeated first until it gets a response.
    """
    service = client.node.create_client(service_type, name)
    wait_until(client, service.service_is_ready)
    retry_timeout = RetryTimeout(client)
    while not retry_timeout.wait_until(service.call_async(probe_request).done):
        pass
    future = service.call_async(request)
    wait_until(client, future.done)
    client.node.destroy_client(service)
    return future.result()


def get_state_label(client, node):
    request = GetState.Request()
    return call_service(client, GetState, f"{node}/get_state", request, request).current_state.label


def change_state(client, node, label):
    request = build_ros_message(ChangeState.Request, {"transition": {"label": label}})
    probe_request = build_ros_message(ChangeState.Request, {"transition": {"label": "no_such_transition"}})
    assert call_service(client, ChangeState, f"{node}/change_state", request, probe_request).success


def set_parameter(client, node, name, value):
    request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
    return call_service(
        client, SetParameters, f"{node}/set_parameters", request, SetParameters.Request()
    ).results[0]


def publish_extrinsics(client, **rotations):
    transforms = [
        {
            "header": build_header_fields(1, "base_link"),
            "child_frame_id": f"{name}_optical",
            "transform": {"translation": {"z": 2.0}, "rotation": rotation},
        }
        for name, rotation in rotations.items()
    ]
    publisher = client.node.create_publisher(TFMessage, "/tf_static", qos.STATIC_TRANSFORMS)
    publisher.publish(build_ros_message(TFMessage, {"transforms": transforms}))
    return publisher


class OdometryPublisher:
    """Publishes the pose of base_link in odom, with the same interface as SimulatedCamera."""

    def __init__(self, client, **pose):
        self._publisher = client.node.create_publisher(TFMessage, "/tf", qos.TRANSFORMS)
        self.pose = {"x": 0.0, "y": 0.0, "z": 0.0} | pose

    def publish_sample(self, stamp_ns):
        transform = dict(
            zip(("translation", "rotation"), build_pose_fields(**self.pose).values(), strict=True)
        )
        stamped_transform = {
            "header": build_header_fields(stamp_ns, "odom"),
            "child_frame_id": "base_link",
            "transform": transform,
        }
        self._publisher.publish(build_ros_message(TFMessage, {"transforms": [stamped_transform]}))


class SimulatedCamera:
    """Publishes noise unless `fixed_image` is set. Its camera_info is published once, latched."""

    def __init__(
        self, client, name, *, compressed=False, reliable=True, calibrated=True, encoding="bgr8", depth=None
    ):
        self.topic = f"/{name}/image_raw{'/compressed' if compressed else ''}"
        self.frame_id, self.encoding, self.fixed_image = f"{name}_optical", encoding, None
        self.depth, self.depth_topic = depth, "none" if depth is None else f"/{name}/depth/image_raw"
        self._random, profile = np.random.default_rng(0), qos.build_profile(100, reliable=reliable)
        self.image_publisher = client.node.create_publisher(
            CompressedImage if compressed else Image, self.topic, profile
        )
        if depth is not None:
            self._depth_publisher = client.node.create_publisher(Image, self.depth_topic, profile)
        if calibrated:
            self.info_publisher = client.node.create_publisher(
                CameraInfo, f"/{name}/camera_info", qos.build_profile(1, latched=True)
            )
            self.publish_camera_info()

    def publish_camera_info(self, intrinsics=INTRINSICS, stamp_ns=1):
        info = {
            "width": intrinsics.width,
            "height": intrinsics.height,
            "k": intrinsics.matrix,
            "distortion_model": "plumb_bob",
            "d": [0] * 5,
        }
        self.info_publisher.publish(
            build_ros_message(CameraInfo, info | {"header": build_header_fields(stamp_ns, self.frame_id)})
        )

    def generate_noise(self, width=WIDTH, height=HEIGHT):
        return self._random.integers(0, 256, (height, width, 3), np.uint8)

    def publish_sample(self, stamp_ns, *, corrupt=False):
        header = {"header": build_header_fields(stamp_ns, self.frame_id)}
        pixels = self.generate_noise() if self.fixed_image is None else self.fixed_image
        fields = build_raw_image_fields(pixels, self.encoding)
        if self.image_publisher.msg_type is CompressedImage:
            fields = {"format": "jpeg", "data": cv2.imencode(".jpg", pixels)[1]}
        if corrupt:
            fields["data"] = fields["data"].ravel()[:100]
        if self.depth is not None:
            noise = self._random.random(self.depth.shape, np.float32) / 1000  # avoids the frozen check
            depth = self.depth + noise if self.fixed_image is None else self.depth
            self._depth_publisher.publish(
                build_ros_message(Image, build_raw_image_fields(depth, "32FC1") | header)
            )
        self.image_publisher.publish(build_ros_message(self.image_publisher.msg_type, fields | header))


def build_raw_image_fields(pixels, encoding):
    size = {"width": pixels.shape[1], "height": len(pixels), "step": pixels[0].nbytes}
    return size | {"encoding": encoding, "data": pixels.view(np.uint8)}


def render_front_depth(*boxes):
    """Return the depth image of `boxes` from the camera with FORWARD_ROTATION."""
    return rooms.render_depth(make_camera(position=(0, 0, 2), pitch=30, intrinsics=INTRINSICS), boxes)


def get_cells(grid):
    return np.asarray(grid.data).reshape(grid.info.height, grid.info.width)


def get_cell(grid, x, y):
    origin, size = grid.info.origin.position, grid.info.resolution
    return get_cells(grid)[int((y - origin.y) // size), int((x - origin.x) // size)]


def is_unknown(grid):
    return (np.asarray(grid.data) == -1).all()


def publish_frames_until(client, cameras, condition):
    """Publish frames at 10 Hz until `condition()` is true, and return their stamps."""
    stamps_ns, deadline = [], time.monotonic() + TIMEOUT_S
    while not stamps_ns or not condition():
        assert time.monotonic() < deadline, f"the condition is false after {TIMEOUT_S} s"
        stamps_ns.append(time.time_ns())
        for camera in cameras:
            camera.publish_sample(stamps_ns[-1])
        client.sleep(0.1)
    return stamps_ns
