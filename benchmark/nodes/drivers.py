"""Camera drivers that play `plaza`, in separate processes."""

import multiprocessing
import struct
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from delta_perception.cameras import load_rig
from delta_perception.interfaces import NS_PER_S, build_header_fields, serialize_message
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.transport import qos
from delta_perception.sync.sensor_input import COMPRESSED_IMAGE, IMAGE
from delta_tools.ros.client import open_ros_client

WIDTH, HEIGHT = 1600, 900
JPEG_QUALITY = 80
STAMP_BYTES = slice(4, 12)  # byte range in a serialised message that starts with a header
CONNECT_TIMEOUT_S = 60


def load_plaza_clip(data_directory: Path, frame_count: int, as_jpeg: bool) -> list[bytes]:
    """Return `frame_count` serialised image messages, upscaled to WIDTH x HEIGHT."""

    def serialize_image(image: np.ndarray) -> bytes:
        pixels, header = cv2.resize(image, (WIDTH, HEIGHT)), {"header": build_header_fields(1, "camera")}
        if as_jpeg:
            jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
            return serialize_message(COMPRESSED_IMAGE, header | {"format": "jpeg", "data": jpeg})
        layout = {"width": WIDTH, "height": HEIGHT, "step": 3 * WIDTH, "encoding": "bgr8"}
        return serialize_message(IMAGE, header | layout | {"data": pixels})

    video = cv2.VideoCapture(str(data_directory / "plaza/view001.avi"))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(serialize_image, (video.read()[1] for _ in range(frame_count))))


def build_camera_ring(data_directory: Path, topics: Sequence[str]) -> list[dict[str, Any]]:
    """Return rig file entries: for each topic, the camera of `plaza` rotated about the world's z axis."""
    [camera] = load_rig(data_directory / "plaza/calibration.json").calibrated()
    intrinsics = camera.intrinsics.scale_axes(
        WIDTH / camera.intrinsics.width, HEIGHT / camera.intrinsics.height, WIDTH, HEIGHT
    )
    cameras = []
    for index, topic in enumerate(topics):
        rotation = np.eye(4)
        rotation[:3, :3] = cv2.Rodrigues(np.array([0, 0, 2 * np.pi * index / len(topics)]))[0]
        intrinsic_fields = {
            "width": WIDTH,
            "height": HEIGHT,
            "K": intrinsics.matrix.tolist(),
            "D": list(intrinsics.distortion),
        }
        pose = (rotation @ camera.ground_from_camera).tolist()
        cameras.append(
            {"name": f"c{index}", "image_topic": topic, **intrinsic_fields, "ground_from_camera": pose}
        )
    return cameras


class CameraDriver:
    """Publishes its cameras' images in sequence at each stamp. It forks, so create it before ROS starts."""

    def __init__(self, clip: list[bytes], start_indices: dict[str, int]) -> None:
        self.pipe, child_pipe = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=_run_driver, args=(clip, start_indices, child_pipe), daemon=True)
        self.process.start()

    def close(self) -> None:
        self.process.terminate()
        self.process.join()


def _run_driver(clip: list[bytes], start_indices: dict[str, int], pipe: Connection) -> None:
    """Send the connection result, then publish a frame set for each stamp of each list from `pipe`.

    The response to a list holds the start and end time of the last publish call of each frame set.
    """
    ping_pong_clip = clip + clip[-2:0:-1]
    with open_ros_client("driver") as client:
        publishers = [
            client.node.create_publisher(
                get_message_class(COMPRESSED_IMAGE if topic.endswith("/compressed") else IMAGE),
                topic,
                qos.IMAGES,
            )
            for topic in start_indices
        ]
        pipe.recv()
        pipe.send(
            client.wait_until(
                lambda: all(publisher.get_subscription_count() for publisher in publishers), CONNECT_TIMEOUT_S
            )
        )
        while True:
            call_times_ns = []
            for index, stamp_ns in enumerate(pipe.recv()):
                stamp = struct.pack("<iI", *divmod(stamp_ns, NS_PER_S))
                frames = [
                    ping_pong_clip[(start_index + index) % len(ping_pong_clip)]
                    for start_index in start_indices.values()
                ]
                images = [
                    b"".join([frame[: STAMP_BYTES.start], stamp, memoryview(frame)[STAMP_BYTES.stop :]])
                    for frame in frames
                ]
                time.sleep(max(stamp_ns - time.time_ns(), 0) / NS_PER_S)
                for publisher, image in zip(publishers, images, strict=True):
                    call_start_ns = time.time_ns()
                    publisher.publish(image)
                call_times_ns.append((call_start_ns, time.time_ns()))
            pipe.send(call_times_ns)
