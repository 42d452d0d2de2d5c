import cv2
import numpy as np
import pytest

from delta_perception.cameras import load_rig
from delta_perception.errors import InputError

EXTRINSICS = "position: [0, 0, 1], roll_pitch_yaw_deg: [0, 0, 0]"
CAMERA_INFO_YAML = """image_width: 640
image_height: 480
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 320, 0, 501, 240, 0, 0, 1]}
distortion_coefficients: {rows: 1, cols: 5, data: [-0.2, 0, 0, 0, 0]}
"""
KALIBR_CHAIN_YAML = """cam0: &first
  camera_model: pinhole
  intrinsics: [500, 501, 320, 240]
  distortion_model: radtan
  distortion_coeffs: [-0.2, 0, 0, 0]
  resolution: [640, 480]
cam1: *first
"""


def load_rig_from_text(directory, *cameras):
    (directory / "rig.yaml").write_text("cameras:\n" + "".join(f"- {{{camera}}}\n" for camera in cameras))
    return load_rig(directory / "rig.yaml")


@pytest.mark.parametrize(
    ("name", "size", "fx", "model", "k1"),
    [
        ("camera_info_rovio_equidistant", (752, 480), 470.349, "equidistant", -0.0028217),
        ("camera_info_rovio_euroc_plumb_bob", (752, 480), 458.654, "plumb_bob", -0.283408),
        ("camera_info_usb_cam_plumb_bob", (640, 480), 438.783, "plumb_bob", -0.361976),
        ("kalibr_euroc_radtan", (752, 480), 457.587, "plumb_bob", -0.283684),
        ("kalibr_t265_equidistant", (848, 800), 281.492, "equidistant", -0.002848),
    ],
)
def test_real_calibration_files_load_unmodified(data_directory, tmp_path, name, size, fx, model, k1):
    intrinsics = (
        load_rig_from_text(
            tmp_path, f"name: cam1, calibration: '{data_directory}/calibration_files/{name}.yaml'"
        )
        .cameras[0]
        .intrinsics
    )
    assert ((intrinsics.width, intrinsics.height), intrinsics.model) == (size, model)
    assert (intrinsics.fx, intrinsics.distortion[0]) == pytest.approx((fx, k1), rel=1e-4)


@pytest.mark.parametrize(("posed_key", "left_y"), [("cam0", 0), ("cam1", 0.063)])
def test_one_pose_determines_all_poses_of_a_kalibr_chain(data_directory, tmp_path, posed_key, left_y):
    chain = f"calibration: '{data_directory}/calibration_files/kalibr_t265_equidistant.yaml'"
    entries = (
        f"name: my_{key}, {chain}, calibration_camera: {key}, {EXTRINSICS * (key == posed_key)}"
        for key in ("cam0", "cam1")
    )
    rig = load_rig_from_text(tmp_path, *entries)
    positions = [np.array(camera.ground_from_camera)[:3, 3] for camera in rig.calibrated()]
    np.testing.assert_allclose(positions, [(0, left_y, 1), (0, left_y - 0.063, 1)], atol=1e-3)
    assert rig.cameras[1].image_topic == "/t265/fisheye2/image_raw"


def test_rectified_topic_uses_the_projection_and_rectification_matrices(data_directory, tmp_path):
    info = f"calibration: '{data_directory}/calibration_files/camera_info_usb_cam_plumb_bob.yaml'"
    [camera] = load_rig_from_text(
        tmp_path, f"name: a, image_topic: /a/image_rect, {info}, {EXTRINSICS}"
    ).calibrated()
    assert (camera.intrinsics.fx, any(camera.intrinsics.distortion)) == (393.6538, False)
    assert camera.ground_from_camera[1][2] == pytest.approx(-0.006034)


def test_paths_are_relative_to_the_rig_file_and_black_pixels_are_masked(tmp_path):
    (tmp_path / "a.yaml").write_text(CAMERA_INFO_YAML)
    cv2.imwrite(str(tmp_path / "body.png"), np.where(np.indices((48, 64))[0] < 40, 255, 0).astype(np.uint8))
    [camera] = load_rig_from_text(
        tmp_path, f"name: a, calibration: a.yaml, mask: body.png, {EXTRINSICS}"
    ).calibrated()
    assert (camera.intrinsics.fy, camera.mask.is_masked[40:].all(), camera.mask.is_masked[:40].any()) == (
        501,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("content", "keys", "cause"),
    [
        (CAMERA_INFO_YAML, "calibration: missing.yaml", r"missing\.yaml cannot be read"),
        (CAMERA_INFO_YAML, "calibration: a.yaml, width: 640", "both calibration and width"),
        (CAMERA_INFO_YAML, "calibration_camera: cam0", "no `calibration:`"),
        (CAMERA_INFO_YAML, "mask: a.yaml", "not a valid PNG"),
        (CAMERA_INFO_YAML.replace("500, 0", "0, 0"), "calibration: a.yaml", "not calibrated"),
        (
            CAMERA_INFO_YAML.replace("501, ", ""),
            "calibration: a.yaml",
            r"a\.yaml, line 3: camera_matrix holds 8",
        ),
        ("image_width: 640", "calibration: a.yaml", "needs image_height"),
        (KALIBR_CHAIN_YAML, "calibration: a.yaml", "cam0, cam1. Set calibration_camera"),
        (
            KALIBR_CHAIN_YAML.replace("pinhole", "omni"),
            "calibration: a.yaml, calibration_camera: cam0",
            "line 2.*'omni'",
        ),
        (
            KALIBR_CHAIN_YAML.replace("radtan", "fov"),
            "calibration: a.yaml, calibration_camera: cam1",
            "'fov' is unknown",
        ),
    ],
)
def test_invalid_calibration_is_rejected_with_its_line_number(tmp_path, content, keys, cause):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(InputError, match=rf"rig\.yaml, line 2: .*{cause}"):
        load_rig_from_text(tmp_path, f"name: a, {keys}")
