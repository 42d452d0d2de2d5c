"""Bags made from the public recordings in the data directory, for tests and benchmarks."""

import heapq
import json
import shutil
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from delta_perception.cameras import load_rig
from delta_perception.interfaces import build_bag_message, build_header_fields
from delta_tools.bags import Bag, BagWriter
from delta_tools.bags.records import POINT_CLOUD
from delta_tools.bags.video_bag import START_NS, make_bag
from delta_tools.bags.video_sources import read_video_source

LIDAR_TOPIC = "/lidar"


@dataclass(frozen=True)
class DatasetSpec:
    source_pattern: str  # one camera's video, image directory or image
    rate_hz: float  # of the frame numbers in truth.csv and in the image file names
    max_distance_m: float  # for a detection to match a label
    area: tuple[float, ...] = ()  # where calibration.json gives none


DATASETS = {
    "terrace": DatasetSpec("{camera}", 25, 0.5),
    "plaza": DatasetSpec("{camera}.avi", 10, 1.0),
    "lab": DatasetSpec("{camera}.mp4", 60, 0.5),
    "nuscenes": DatasetSpec("{camera}.jpg", 2, 2.0, (-40, 40, -40, 40)),
}


@dataclass(frozen=True)
class Recording:
    bag: Path
    rig_file: Path
    stamps_ns: list[int]
    area: tuple[float, ...]  # that the labels cover
    max_distance_m: float
    has_lidar: bool

    @property
    def area_option(self):
        return ["--area", *map(str, self.area)] if self.area else []

    @property
    def scoring_options(self):
        """The ground-truth options for `delta-perception evaluate`."""
        labels = ["--labels", str(self.rig_file.with_name("truth.csv"))]
        lidar = ["--lidar", LIDAR_TOPIC] if self.has_lidar else []
        return [*labels, *lidar, "--match-distance", str(self.max_distance_m), *self.area_option]


def make_recording(
    data_directory, scene, bag, *, start=0, count=None, step=1, brightness=1.0, image_format="jpeg"
):
    """Write a bag of `scene` to `bag`: `count` frame sets (None: all), every `step`th from index `start`."""
    directory, spec, bag = Path(data_directory) / scene, DATASETS[scene], Path(bag)
    rig_file = directory / "calibration.json"
    rig = load_rig(rig_file)
    stamps_ns = set()

    def read_frames(camera):
        frames = read_video_source(
            directory / spec.source_pattern.format(camera=camera), spec.rate_hz, numbered=True
        )
        for frame in islice(islice(frames, start, None, step), count):
            stamps_ns.add(START_NS + frame.time_ns)
            if brightness == 1:
                yield frame
            else:
                yield replace(frame, source=cv2.convertScaleAbs(frame.load_pixels(), alpha=brightness))

    make_bag(bag, rig, {name: read_frames(name) for name in rig.names}, image_format=image_format)
    if has_lidar := (directory / "lidar_xyzi.npy").exists():
        cloud = make_point_cloud(np.load(directory / "lidar_xyzi.npy")[:, :3], START_NS, "world")
        add_messages(bag, [(LIDAR_TOPIC, START_NS, cloud)])
    area = json.loads(rig_file.read_text()).get("area")
    area = (*area["x"], *area["y"]) if area else spec.area
    return Recording(bag, rig_file, sorted(stamps_ns), area, spec.max_distance_m, has_lidar)


def make_point_cloud(points, stamp_ns, frame):
    data = np.ascontiguousarray(points, "<f4")
    fields = [
        {"name": name, "offset": 4 * index, "datatype": 7, "count": 1} for index, name in enumerate("xyz")
    ]
    layout = {"height": 1, "width": len(data), "point_step": 12, "row_step": data.nbytes, "fields": fields}
    return build_bag_message(
        POINT_CLOUD, layout | {"header": build_header_fields(stamp_ns, frame), "data": data.view(np.uint8)}
    )


def add_messages(directory, messages):
    """Rewrite the bag in `directory`, merging in `messages`, which are (topic, time_ns, message)."""
    old_directory = directory.rename(directory.with_name(f"{directory.name}.old"))
    with Bag(old_directory) as bag, BagWriter(directory) as writer:
        existing_messages = (
            (stored.topic, stored.time_ns, stored.parse_message()) for stored in bag.read_messages()
        )
        for topic, time_ns, message in heapq.merge(existing_messages, messages, key=lambda entry: entry[1]):
            writer.write(topic, time_ns, message, latched=topic == "/tf_static")
    shutil.rmtree(old_directory)
