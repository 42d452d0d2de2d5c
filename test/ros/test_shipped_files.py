import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from bev_fusion.outputs.messages import DETECTION_GRID, DETECTIONS, OBSTACLES, OUTPUTS, SCAN
from bev_fusion.result import OBSTACLE_POINT_HEIGHT_M
from bev_fusion.settings import FusionSettings
from delta_perception.ros.transport.dds_profile import get_profile_variables
from delta_tools.ros.parameter_reference import format_reference_page

ROOT = Path(__file__).parents[2]


def test_the_parameter_page_is_current():
    assert (ROOT / "docs/parameters.md").read_text(encoding="utf-8") == format_reference_page(), (
        "run `make docs`"
    )


def test_every_output_is_documented():
    page = (ROOT / "docs/topics.md").read_text(encoding="utf-8")
    assert [topic for topic in OUTPUTS if f"`{topic}`" not in page] == []


def test_every_package_file_is_included_in_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    shipped = {".py", ".pyc", *(Path(pattern).suffix for pattern in patterns)}
    files = [
        path
        for name in ("delta_perception", "bev_fusion", "delta_tools")
        for path in (ROOT / name).rglob("*.*")
    ]
    assert [path for path in files if path.suffix not in shipped] == []
    assert [
        path for path in files if path.suffix == ".py" and not path.with_name("__init__.py").exists()
    ] == []


def test_rviz_displays_match_the_published_topics():
    displays = yaml.safe_load((ROOT / "config/perception.rviz").read_text())["Visualization Manager"][
        "Displays"
    ]
    displayed = {display["Topic"]["Value"]: display["Class"] for display in displays if "Topic" in display}
    plugins = {
        topic: output.message_type.rpartition("/")[2].replace("OccupancyGrid", "Map")
        for topic, output in OUTPUTS.items()
    }
    plugins |= {"debug/cameras": "MarkerArray", "debug/changes": "Image"}
    del plugins[DETECTIONS], plugins[DETECTION_GRID]  # RViz has no display for them
    assert displayed == {topic: f"rviz_default_plugins/{plugin}" for topic, plugin in plugins.items()}


def test_the_costmap_marks_from_the_cloud_and_clears_only_from_a_recent_scan():
    costmap = yaml.safe_load((ROOT / "config/nav2_costmap.yaml").read_text())["local_costmap"][
        "local_costmap"
    ]["ros__parameters"]
    layer = costmap[costmap["plugins"][0]]
    marking, clearing = (layer[name] for name in layer["observation_sources"].split())
    for source, topic, is_cloud in ((marking, OBSTACLES, True), (clearing, SCAN, False)):
        assert (source["topic"], source["marking"], source["clearing"]) == (
            f"/{topic}",
            is_cloud,
            not is_cloud,
        )
        assert OUTPUTS[topic].message_type.endswith(source["data_type"])
        assert source["min_obstacle_height"] < 0 < OBSTACLE_POINT_HEIGHT_M < source["max_obstacle_height"]
    assert costmap["track_unknown_space"]
    assert min(marking["expected_update_rate"], clearing["observation_persistence"]) > 0
    assert clearing["raytrace_min_range"] == FusionSettings.blind_radius_m
    assert clearing["raytrace_max_range"] <= marking["obstacle_max_range"]


def test_the_two_dds_profiles_differ_only_in_spelling():
    old, new = (Path(path).read_text().partition("-->")[2] for path in get_profile_variables().values())
    assert old.replace("heartbeatPeriod", "heartbeat_period") == new != old


def test_the_dds_profile_uses_no_multicast_with_localhost_discovery(request):
    pytest.importorskip("rclpy")
    request.getfixturevalue("client")
    multicast_port = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"])
    sockets = Path("/proc/net/udp").read_text().splitlines()[1:]
    ports = {int(line.split()[1].partition(":")[2], 16) for line in sockets}
    assert multicast_port + 10 in ports
    assert multicast_port not in ports
    # Only this process's segments: those of parallel tests appear and disappear.
    segments = set(re.findall(r"/dev/shm/fast\S+$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    assert max(Path(segment).stat().st_size for segment in segments if "port" not in segment) >= 64 * 2**20
