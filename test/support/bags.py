"""Small synthetic bags, built topic by topic."""

import cv2
import numpy as np

from delta_perception.interfaces import build_bag_message, build_header_fields
from delta_perception.sync.sensor_input import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, TF_MESSAGE
from delta_tools.bags import BagWriter

START_NS, PERIOD_NS = 10**12, 100_000_000
WIDTH, HEIGHT = 96, 64
K = [80.0, 0, 47.5, 0, 80.0, 31.5, 0, 0, 1]
CAMERA_ROTATION = dict(
    zip("xyzw", (-0.5792, 0.5792, -0.4056, 0.4056), strict=True)
)  # pitched 20 degrees down


def get_stamp_ns(index):
    return START_NS + index * PERIOD_NS


def make_image(index):
    """Return a fixed pattern with a moving square. The top-left pixel's value is `index`."""
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8), (WIDTH, HEIGHT))
    pixels[20:28, index % 80 : index % 80 + 8] = 255
    pixels[0, 0] = index
    return pixels


class BagBuilder:
    """Collects messages through chained `add_*` calls, and writes them as a bag with `save`."""

    def __init__(self, frame_count=4):
        self.frame_indices = range(frame_count)
        self.messages = []

    def add_message(self, topic, time_ns, message_type, fields):
        self.messages.append((topic, time_ns, build_bag_message(message_type, fields)))
        return self

    def add_images(self, topic, frame, *, indices=None, encoding="bgr8", get_stamp=get_stamp_ns):
        for index in indices or self.frame_indices:
            fields = {"header": build_header_fields(get_stamp(index), frame)}
            if topic.endswith(("compressed", "compressedDepth")):
                data = cv2.imencode(".png", make_image(index))[1]
                self.add_message(
                    topic,
                    get_stamp_ns(index),
                    COMPRESSED_IMAGE,
                    fields | {"format": f"{encoding}; png", "data": data},
                )
            else:
                fields |= {"width": WIDTH, "height": HEIGHT, "step": 3 * WIDTH, "encoding": encoding}
                self.add_message(topic, get_stamp_ns(index), IMAGE, fields | {"data": make_image(index)})
        return self

    def add_floor_depth(self, topic, frame):
        """Add depth images of an empty floor, for a camera with the pose of `add_transform`."""
        pitch, rows = np.radians(20), np.arange(HEIGHT).repeat(WIDTH)
        downward_slope = np.sin(pitch) + np.cos(pitch) * (rows - K[5]) / K[4]
        metres = np.where(downward_slope > 0.1, 2 / downward_slope, np.nan).astype("<f4")
        image = {
            "width": WIDTH,
            "height": HEIGHT,
            "step": 4 * WIDTH,
            "encoding": "32FC1",
            "data": metres.view("u1"),
        }
        for index in self.frame_indices:
            self.add_message(
                topic,
                get_stamp_ns(index),
                IMAGE,
                image | {"header": build_header_fields(get_stamp_ns(index), frame)},
            )
        return self

    def add_camera_info(self, topic, frame, *, time_ns=START_NS, k=K):
        fields = {"header": build_header_fields(time_ns, frame), "width": WIDTH, "height": HEIGHT, "k": k}
        return self.add_message(topic, time_ns, CAMERA_INFO, fields | {"distortion_model": "plumb_bob"})

    def add_transform(self, frame, *, topic="/tf_static", time_ns=START_NS, parent="world", x=0.0):
        transform = {"translation": {"x": x, "z": 2.0}, "rotation": CAMERA_ROTATION}
        stamped = {
            "header": build_header_fields(time_ns, parent),
            "child_frame_id": frame,
            "transform": transform,
        }
        return self.add_message(topic, time_ns, TF_MESSAGE, {"transforms": [stamped]})

    def add_camera(self, name, image="image_raw"):
        frame = f"{name}_optical"
        return (
            self.add_transform(frame)
            .add_camera_info(f"/{name}/camera_info", frame)
            .add_images(f"/{name}/{image}", frame)
        )

    def save(self, directory):
        with BagWriter(directory) as writer:
            for message in sorted(self.messages, key=lambda message: message[1]):
                writer.write(*message)
        return directory
