"""The released commands, options, launch arguments, message fields and installed files.

The expected names are literals, so that editing the docs cannot change them. Additions pass.
"""

import json
import re
import sys

import pytest

from test.released.parameters import BACKBONE_SETTINGS, FUSION_SETTINGS, NODE_PARAMETERS
from test.released.support import REPOSITORY_ROOT, assert_contains, run_cli, run_process


def format_options(setting_names):
    return " ".join(f"--{name.replace('_', '-')}" for name in setting_names)


STAGE_SETTINGS = BACKBONE_SETTINGS.keys() | FUSION_SETTINGS.keys()
BAG_OPTIONS = "--out --overwrite --camera --depth --no-depth"
COMMAND_OPTIONS = {
    "demo": "--out --overwrite --frames --model --device",
    "doctor": f"{BAG_OPTIONS} --rig --frame --ground-height-m --device --seconds",
    "replay": f"{BAG_OPTIONS} --max-frames --preview --no-preview {format_options(STAGE_SETTINGS)}",
    "evaluate": f"""{BAG_OPTIONS} --max-frames --labels --lidar --true-depth --agreement --no-agreement
        --min --max --match-distance --max-gap --min-points --rename --jobs --scheduler
        {format_options(STAGE_SETTINGS)}""",
    "make-bag": """--out --overwrite --camera --rig --depth --depth-scale --rate --numbered --start --step
        --max-frames --format""",
    "tune": f"--out --overwrite --camera --budget --max-frames {format_options(BACKBONE_SETTINGS)}",
    "fit": f"""{BAG_OPTIONS} --lidar --trunk --steps
        {format_options(STAGE_SETTINGS - {"threshold_scale", "learned_free_space"})}""",
    "import-checkpoint": "--out --overwrite --rig",
    "play": "--rig --lock-step --no-lock-step --rate --namespace --list",
}
MESSAGE_FIELDS = {
    "DetectionGrid": "std_msgs/Header header; nav_msgs/MapMetaData info; string[] classes; int8[] data",
    "Features": """std_msgs/Header header; uint64 sequence; string source; builtin_interfaces/Time set_stamp;
        uint32 set_size; string model_hash; string[] classes; LevelledCamera camera; Odometry odometry;
        uint8 OK=0; uint8 COVERED=1; uint8 FROZEN=2; uint8 DARK=3; uint8 STALLING=4; uint8 health;
        float32 work_share; Layer[] layers""",
    "Frustum": """string projection; uint32 rows; uint32 columns; uint32 bins; float64 row_start;
        float64 row_step; float64 column_start; float64 column_step; float64 depth_start;
        float64 depth_step""",
    "Layer": """string name; Frustum frustum; uint64 key_sequence; builtin_interfaces/Time key_stamp;
        int32[] pixels; PixelValues depth; PixelValues context""",
    "LevelledCamera": """string name; uint32 width; uint32 height; float64 fx; float64 fy; float64 cx;
        float64 cy; float64[16] ground_from_camera; float64 ground_z""",
    "Odometry": "string frame; float64 x; float64 y; float64 z; float64 yaw",
    "PixelValues": "uint32 width; uint16[] run_starts; uint16[] run_lengths; string encoding; uint8[] data",
}
LAUNCH_DEFAULTS = {"single_process": "false", "namespace": "", "use_sim_time": "false", "rviz": "false"}
# launch and launch_ros are not on PyPI, so mocks record the declarations.
PRINT_LAUNCH_ARGUMENTS = """
import json, runpy, sys
from unittest.mock import MagicMock

for name in '''launch launch.actions launch.conditions launch.launch_context launch.launch_description
    launch.logging launch.substitutions launch_ros launch_ros.actions launch_ros.parameter_descriptions
    launch_ros.substitutions'''.split():
    sys.modules[name] = MagicMock()
runpy.run_path(sys.argv[1])["generate_launch_description"]()
calls = sys.modules["launch.actions"].DeclareLaunchArgument.call_args_list
print(json.dumps({call.args[0]: call.kwargs.get("default_value") for call in calls}))
"""


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_has_released_options(command):
    declarations = re.findall(r"^  (-\S+(?: \S+)*)", run_cli(command, "--help"), re.MULTILINE)
    assert_contains(re.findall(r"--[\w-]+", " ".join(declarations)), COMMAND_OPTIONS[command])


@pytest.mark.parametrize("message_name", MESSAGE_FIELDS)
def test_message_has_released_fields_and_constants(message_name):
    lines = (REPOSITORY_ROOT / "msg" / f"{message_name}.msg").read_text().splitlines()
    declarations = {" ".join(line.partition("#")[0].split()) for line in lines}
    assert {field.strip() for field in MESSAGE_FIELDS[message_name].split(";")} <= declarations


@pytest.mark.parametrize(
    ("file_name", "extra_defaults"),
    [("perception.launch.py", {}), ("replay.launch.py", {"bag": None, "lock_step": "true", "rate": "1.0"})],
)
def test_launch_file_has_released_arguments(file_name, extra_defaults):
    command = [sys.executable, "-c", PRINT_LAUNCH_ARGUMENTS, REPOSITORY_ROOT / "launch" / file_name]
    defaults = json.loads(run_process(command))
    assert (LAUNCH_DEFAULTS | extra_defaults).items() <= defaults.items()
    assert defaults["params_file"].endswith("config/perception.yaml")
    for parameters in NODE_PARAMETERS.values():
        assert parameters.keys() <= defaults.keys()


@pytest.mark.parametrize(
    ("directory", "file_names"),
    [
        ("scripts", "delta-perception backbone_node fusion_node perception_node"),
        ("config", "perception.yaml perception.rviz lock_step.yaml nav2_costmap.yaml"),
        ("config", "fastdds_large_messages.xml fastdds3_large_messages.xml"),
    ],
)
def test_released_files_exist(directory, file_names):
    assert_contains((path.name for path in (REPOSITORY_ROOT / directory).iterdir()), file_names)
