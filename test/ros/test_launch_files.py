"""Both launch files under the real launch_ros, which PyPI does not have."""

import subprocess
import sys
from dataclasses import replace

import pytest

pytest.importorskip("launch_ros", reason="needs launch_ros, from a ROS 2 installation")
pytest.importorskip("launch_pytest", reason="needs launch_pytest, from a ROS 2 installation")

import launch_pytest
from launch import LaunchDescription, LaunchService
from launch.actions import IncludeLaunchDescription, RegisterEventHandler
from launch.event_handlers import OnProcessExit

from bev_fusion.outputs.messages import DETECTIONS
from delta_perception.cameras import load_rig
from delta_perception.shared_files import get_share_directory
from delta_tools.bags.video_bag import make_bag
from delta_tools.bags.video_sources import VideoFrame
from delta_tools.ros.processes import get_parameter_file
from test.support import graph
from test.support.recordings import make_recording


def include_launch_file(name, exit_codes, **arguments):
    path = get_share_directory() / "launch" / name
    exit_handler = OnProcessExit(
        on_exit=lambda event, _: exit_codes.update({event.process_name: event.returncode})
    )
    launch_file = IncludeLaunchDescription(
        str(path), launch_arguments=[(name, str(value)) for name, value in arguments.items()]
    )
    return LaunchDescription(
        [RegisterEventHandler(exit_handler), launch_file, launch_pytest.actions.ReadyToTest()]
    )


@pytest.fixture
def exit_codes():
    return {}


@pytest.fixture
def clip(data_directory, tmp_path):
    return make_recording(data_directory, "plaza", tmp_path / "bag", count=3)


@pytest.fixture
def outputs(client):
    return graph.collect_outputs(client, "/robot")


@launch_pytest.fixture(params=[False, True], ids=["two_nodes", "single_process"])
def live_launch(request, isolated_graph, model_parameters, exit_codes, tmp_path):
    edited = tmp_path / "edited.yaml"
    edited.write_text(get_parameter_file().read_text().replace("cell_size_m: 0.0", "cell_size_m: 0.2"))
    settings = {"image_topics": "/front/image_raw, /rear/image_raw", "area": "-8,8.0,-4,4", "device": "cpu"}
    settings |= {"params_file": edited}
    return include_launch_file(
        "perception.launch.py",
        exit_codes,
        namespace="robot",
        single_process=request.param,
        **settings,
        **model_parameters,
    )


@pytest.mark.launch(fixture=live_launch)
def test_live_launch_file_produces_grids_from_cameras(client, outputs, exit_codes):
    cameras = [graph.SimulatedCamera(client, name) for name in ("front", "rear")]
    graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION, rear=graph.BACKWARD_ROTATION)
    graph.publish_frames_until(
        client, cameras, lambda: any(len(message.detections) == 2 for message in outputs[DETECTIONS])
    )
    assert outputs["bev/occupancy"][0].info.width == 80
    yield
    assert set(exit_codes.values()) == {0}


@launch_pytest.fixture
def replay_launch(isolated_graph, outputs, clip, model_parameters, exit_codes):
    return include_launch_file(
        "replay.launch.py", exit_codes, bag=clip.bag, namespace="robot", device="cpu", **model_parameters
    )


@pytest.mark.launch(fixture=replay_launch)
def test_replay_launch_file_plays_every_frame_and_exits(client, outputs, clip, exit_codes):
    graph.wait_until(client, lambda: len(exit_codes) == 3 and len(outputs[DETECTIONS]) == len(clip.stamps_ns))
    assert graph.get_stamps(outputs[DETECTIONS]) == clip.stamps_ns
    assert set(exit_codes.values()) == {0}


def test_a_node_with_invalid_parameters_fails_the_launch(exit_codes):
    service = LaunchService(noninteractive=True)
    service.include_launch_description(include_launch_file("perception.launch.py", exit_codes, device="cpu"))
    assert service.run() == 1
    assert [code for name, code in exit_codes.items() if name.startswith("fusion_node")] == [0]


def test_launch_files_load_without_third_party_dependencies():
    path = get_share_directory() / "launch/replay.launch.py"
    script = f"import runpy, sys; runpy.run_path({str(path)!r}); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "delta_tools.ros.launching" in imported
    assert not {"torch", "cv2", "rosbags", "typer", "scipy"}.intersection(imported)


def test_a_misspelt_argument_starts_no_process(exit_codes, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ros2", "launch", "delta_perception", "perception.launch.py"])
    service = LaunchService(argv=["image_topic:=/front/image_raw"], noninteractive=True)
    service.include_launch_description(include_launch_file("perception.launch.py", exit_codes))
    assert (service.run(), exit_codes) == (1, {})


@launch_pytest.fixture
def depth_replay_launch(isolated_graph, outputs, data_directory, tmp_path, model_parameters, exit_codes):
    room = data_directory / "room_rgbd"
    rig = load_rig(room / "calibration.json")
    colour, depth = (
        {
            "view1": [
                VideoFrame(frame_number=index, time_ns=index * 10**8, source=room / f"view1_{stream}.png")
                for index in range(3)
            ]
        }
        for stream in ("color", "depth")
    )
    make_bag(tmp_path / "bag", replace(rig, cameras=rig.cameras[:1]), colour, depth=depth)
    return include_launch_file(
        "replay.launch.py",
        exit_codes,
        bag=tmp_path / "bag",
        namespace="robot",
        device="cpu",
        **model_parameters,
    )


@pytest.mark.launch(fixture=depth_replay_launch)
def test_replay_launch_file_passes_the_depth_topics_to_the_nodes(client, outputs, exit_codes):
    graph.wait_until(client, lambda: len(exit_codes) == 3)
    assert set(exit_codes.values()) == {0}
    assert [0 in grid.data for grid in outputs["bev/occupancy"] if not graph.is_unknown(grid)] == [True] * 3
