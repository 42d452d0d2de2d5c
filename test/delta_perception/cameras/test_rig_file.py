import json
import re

import numpy as np
import pytest

from delta_perception.cameras import Rig, load_rig
from delta_perception.errors import InputError
from test.support.scenes import INTRINSICS, make_camera

RIG_YAML = """\
ground_frame: base_footprint
cameras:
  - name: front
    image_topic: /front/image_raw
    width: 640
    height: 480
    K: [520, 0, 312, 0, 515, 247, 0, 0, 1]
    D: [0, 0, 0, 0, 0]
    position: [0.4, -0.1, 1.5]
    roll_pitch_yaw_deg: [0, 30, 90]
  - name: 02
"""


def load_rig_from_text(tmp_path, content):
    path = tmp_path / "rig.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_rig(path)


def test_rig_file_is_parsed_to_intrinsics_and_extrinsics(tmp_path):
    rig = load_rig_from_text(tmp_path, RIG_YAML)
    assert (rig.names, rig.ground_frame, rig.cameras[0].intrinsics) == (
        ("front", "02"),
        "base_footprint",
        INTRINSICS,
    )
    pose = np.array(rig.cameras[0].ground_from_camera)
    np.testing.assert_allclose(
        pose[:3].T, [[1, 0, 0], [0, -0.5, -0.866], [0, 0.866, -0.5], [0.4, -0.1, 1.5]], atol=1e-3
    )
    assert rig.cameras[1].intrinsics is rig.cameras[1].ground_from_camera is None


@pytest.mark.parametrize(
    "content",
    [
        RIG_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        RIG_YAML.encode("utf-16"),
        "---\n# comment\n" + RIG_YAML.replace("1.5]", "15e-1]").replace("640", "'640.0'").replace("K:", "k:"),
        RIG_YAML.replace("base_", "/base_").replace("-0.1", "\N{MINUS SIGN}0.1"),
        RIG_YAML.replace("[520, 0, 312, 0, 515, 247, 0, 0, 1]", "[[520, 0, 312], [0, 515, 247], [0, 0, 1]]"),
        RIG_YAML.replace("    height: 480", "    <<: {width: 1, height: 480}") + "    info_topic:\n",
    ],
)
def test_equivalent_encodings_and_syntax_give_the_same_rig(tmp_path, content):
    assert load_rig_from_text(tmp_path, content) == load_rig_from_text(tmp_path, RIG_YAML)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("    width", "\twidth", 5, "tab"),
        ("width: ", "width:\xa0", 5, "no-break space"),
        ("height", "heigth", 6, "Did you mean 'height'"),
        ("    height: 480\n", "", 3, "no height"),
        ("  - name: 02", "    name: 02", 11, "given twice"),
        ("name: 02", "name: front", 3, "2 cameras named"),
        ("1.5]", "1,5]", 9, "decimals with a point"),
        ("1.5]", "1.5 m]", 9, "'1.5 m'"),
        ("1.5]", "1500]", 9, "metres"),
        ("1.5]", "1.5", 10, "from line 9"),
        ("520, 0, 312, 0, 515, 247, 0, 0", "520, 0, 0, 0, 515, 0, 312, 247", 3, "row by row"),
        ("520", "0", 3, "not calibrated"),
        ("D: [0, 0, 0, 0, 0]", "distortion_model: mei", 3, "'mei' is unknown"),
        ("    roll_pitch_yaw_deg: [0, 30, 90]\n", "", 3, "both position and"),
        ("name: 02", "name: x\n    ground_from_camera: [1,0,0,0, 0,1,0,0, 0,0,-1,2]", 12, "not a rotation"),
        ("ground_frame: base_footprint", "#", 3, "Add ground_frame"),
        ("ground_frame: base_footprint", "version: 2", 1, "newer"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, old, new, line, cause):
    with pytest.raises(InputError, match=rf"rig\.yaml, line {line}: .*{re.escape(cause)}"):
        load_rig_from_text(tmp_path, RIG_YAML.replace(old, new))


def test_rounded_rotation_matrix_is_orthonormalised(tmp_path):
    exact = np.array(make_camera(yaw=33, roll=4).ground_from_camera)
    rig = load_rig_from_text(
        tmp_path, json.dumps({"cameras": [{"name": "a", "ground_from_camera": exact.round(2).tolist()}]})
    )
    pose = np.array(rig.cameras[0].ground_from_camera)
    np.testing.assert_allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(pose, exact, atol=0.01)


def assert_cameras_match(rig_path, calibration):
    for camera, expected in zip(load_rig(rig_path).calibrated(), calibration["cameras"], strict=True):
        np.testing.assert_allclose(camera.ground_from_camera, expected["T_world_camera"], atol=1e-4)
        np.testing.assert_allclose(camera.intrinsics.matrix, expected["K"])


def test_dataset_calibrations_load_as_rig_files(data_directory, tmp_path):
    """A calibration loads unmodified unless it has notes on the recording, which are not rig file keys."""
    paths = sorted(data_directory.glob("*/calibration.json"))
    assert paths
    for path in paths:
        calibration = json.loads(path.read_text())
        note_keys = [key for key in calibration if key in ("frame", "depth", "T_base_lidar")]
        rig_path = path
        if note_keys:
            with pytest.raises(InputError, match=note_keys[0]):
                load_rig(path)
            rig_path = tmp_path / "rig.json"
            rig_path.write_text(json.dumps({key: calibration[key] for key in calibration.keys() - note_keys}))
        assert_cameras_match(rig_path, calibration)


def test_camera_names_and_topics_are_derived_from_each_other(tmp_path):
    rig = Rig.from_topics(["/front/image_raw/compressed", "/pair/left", "/pair/right"])
    assert rig.names == ("front", "pair/left", "pair/right")
    assert rig.cameras[0].info_topic == "/front/camera_info"
    resolved_rig = load_rig_from_text(tmp_path, RIG_YAML).resolve_topics(
        ["/front/image_raw/compressed", "/robot/02/image", "/020/image"]
    )
    assert [camera.image_topic for camera in resolved_rig.cameras] == [
        "/front/image_raw/compressed",
        "/robot/02/image",
    ]
    with pytest.raises(InputError, match=r"Camera 02 .*/front/image_raw"):
        load_rig_from_text(tmp_path, RIG_YAML).resolve_topics(["/front/image_raw"])
