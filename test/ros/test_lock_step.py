"""The nodes and replay give the same output, with a real recording, the real model and real processes."""

import csv
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

pytest.importorskip("rclpy")

from bev_fusion.outputs.messages import DETECTIONS
from bev_fusion.ros.fusion_node import FUSION_NODE
from bev_fusion.settings import FusionSettings
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.replay.run import replay_bag
from delta_tools.ros.perception_node import PERCEPTION_NODE
from delta_tools.ros.player import BagPlayer
from delta_tools.ros.processes import get_lock_step_parameter_file
from test.support import graph
from test.support.recordings import make_recording
from test.support.tiny_model import get_model_source

INPUT_SIZE = (448, 256)
TOLERANCE_M = 0.05


@pytest.fixture(scope="module")
def clip(data_directory, tmp_path_factory):
    return make_recording(data_directory, "lab", tmp_path_factory.mktemp("lab") / "bag", count=3, step=3)


@cache
def compute_replay_detections(bag, device):
    backbone = BackboneSettings(device=device, model=get_model_source(), input_size=INPUT_SIZE)
    replay_bag(bag, bag.parent / device, backbone, FusionSettings(device=device), preview=False)
    objects = defaultdict(list)
    with (bag.parent / device / "detections.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            objects[int(row["stamp_ns"])].append((row["class"], [float(row[axis]) for axis in "xyz"]))
    return objects


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "programs", [(BACKBONE_NODE, FUSION_NODE), (PERCEPTION_NODE,)], ids=["two_nodes", "perception_node"]
)
def test_lock_step_detections_match_replay(client, start_node, clip, device, programs):
    expected = compute_replay_detections(clip.bag, str(device))
    assert list(expected) == clip.stamps_ns  # the runner is in every frame
    outputs = graph.collect_outputs(client)
    with Bag(clip.bag) as bag:
        rig = find_cameras(bag, None)
        topics = [camera.image_topic for camera in rig.cameras]
        parameters = {
            "image_topics": topics,
            "model": get_model_source(),
            "input_size": INPUT_SIZE,
            "device": str(device),
        }
        for program in programs:
            start_node(
                program,
                "--params-file",
                str(get_lock_step_parameter_file()),
                **program.filter_parameters(parameters),
            )
        assert list(BagPlayer(client, bag, rig).play_bag_in_lock_step()) == clip.stamps_ns
    graph.wait_until(client, lambda: graph.get_stamps(outputs[DETECTIONS]) == clip.stamps_ns)

    for stamp_ns, message in zip(clip.stamps_ns, outputs[DETECTIONS], strict=True):
        actual = [
            (box.results[0].hypothesis.class_id, [getattr(box.bbox.center.position, axis) for axis in "xyz"])
            for box in message.detections
        ]
        assert sorted(label for label, _ in actual) == sorted(label for label, _ in expected[stamp_ns])
        for label, centre in expected[stamp_ns]:
            errors = [
                np.linalg.norm(np.subtract(centre, actual_centre))
                for name, actual_centre in actual
                if name == label
            ]
            assert min(errors) <= TOLERANCE_M
