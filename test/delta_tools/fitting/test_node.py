import json

import pytest

pytest.importorskip("rclpy")

from bev_fusion.outputs.messages import DETECTIONS, OCCUPANCY
from delta_tools.ros.perception_node import PERCEPTION_NODE
from test.delta_tools.fitting.rigs import UNSEEN_RIG
from test.ros.conftest import client, isolated_graph, running_nodes, start_node  # noqa: F401 (fixtures)
from test.support import graph


def test_perception_node_publishes_obstacles_and_floor_from_colour_only(
    client,  # noqa: F811
    start_node,  # noqa: F811
    model_path,
    tmp_path,
):
    cameras, entries, rig_path = [], [], tmp_path / "rig.json"
    for name, frame in UNSEEN_RIG.render_frame_set(0).frames.items():
        cameras.append(graph.SimulatedCamera(client, name, calibrated=False))
        cameras[-1].fixed_image, intrinsics = frame.pixels[..., ::-1].copy(), frame.camera.intrinsics
        size = {"name": name, "width": intrinsics.width, "height": intrinsics.height}
        entries.append(
            size | {"K": intrinsics.matrix.tolist(), "T_world_camera": frame.camera.ground_from_camera}
        )
    rig_path.write_text(json.dumps({"cameras": entries}))
    outputs = graph.collect_outputs(client)
    start_node(
        PERCEPTION_NODE, rig=str(rig_path), model=model_path, learned_free_space=True, warm_up_wait_s=0
    )
    grids, boxes = outputs[OCCUPANCY], outputs[DETECTIONS]
    graph.publish_frames_until(
        client, cameras, lambda: len(grids) > 4 and 0 in grids[-1].data and boxes and boxes[-1].detections
    )
    assert 100 in [graph.get_cell(grids[-1], label.x, label.y) for label in UNSEEN_RIG.get_labels(0)]
