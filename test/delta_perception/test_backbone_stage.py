import csv
import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneStage
from delta_perception.cameras import Frame, FrameSet, load_rig
from delta_perception.errors import InputError
from delta_perception.features import CameraHealth
from delta_perception.models.registry import load_model
from delta_perception.settings import BackboneSettings
from test.support.scenes import make_camera
from test.support.tiny_model import get_model_source, write_tiny_model

CAMERAS = {
    "a": make_camera("a"),
    "b": make_camera("b", yaw=70),
    "side": make_camera("side", roll=90),
    "c": make_camera("c", yaw=-70),
}


@pytest.fixture(scope="module")
def tiny_settings(tmp_path_factory):
    return BackboneSettings(
        device="cpu", model=str(write_tiny_model(tmp_path_factory.mktemp("model"))), input_size=(64, 96)
    )


def make_image(seed):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8), (640, 480))


def make_frame_set(cameras=CAMERAS, **seeds):
    return FrameSet(7, {name: Frame(cameras[name], 5, make_image(seed)) for name, seed in seeds.items()})


def concatenate_contexts(features):
    return torch.cat([camera_features.model_layer.context for camera_features in features]).cpu()


def test_engine_matches_the_dense_model_on_partial_frame_sets(tiny_settings, device):
    sparse, dense = (
        BackboneStage(replace(tiny_settings, device=str(device), dense=is_dense), CAMERAS)
        for is_dense in (False, True)
    )
    seed_sets = [
        {"a": 0, "b": 1, "side": 2, "c": 3},
        {"a": 0, "b": 4},
        {"c": 5, "side": 6, "a": 7},
        {"b": 4, "a": 7},
    ]
    results = []
    for seeds in seed_sets + seed_sets[-1:] * 3:
        outputs = [stage.encode_frames(make_frame_set(**seeds)) for stage in (sparse, dense)]
        actual, expected = (output.features for output in outputs)
        assert [camera_features.camera.name for camera_features in actual] == [
            name for name in CAMERAS if name in seeds
        ]
        results.append((actual, concatenate_contexts(expected)))
    for actual, expected in results:  # compared last: a later frame must not overwrite an earlier result
        assert len(expected) == len(actual)
        torch.testing.assert_close(
            concatenate_contexts(actual), expected, atol=1e-4 if device.type == "cpu" else 2e-2, rtol=0
        )
    assert not torch.equal(results[0][1][1], results[1][1][1])
    assert [output.work_share for output in outputs] == [0, 1]
    assert not sparse.get_camera_view("a").changed.any()
    assert sparse.get_camera_view("side").pixels.shape == (96, 64, 3)
    assert [
        (camera_features.sequence, camera_features.set_size, camera_features.set_stamp_ns)
        for camera_features in actual
    ] == [(7, 2, 7), (6, 2, 7)]


def test_changed_extrinsics_apply_to_the_next_frame(tiny_settings, device):
    settings, raised_cameras = (
        replace(tiny_settings, device=str(device), dense=True),
        {"a": make_camera("a", (0, 0, 3), pitch=25)},
    )
    stage = BackboneStage(settings, ["a"])
    stage.process(make_frame_set(a=0))
    moved, fresh = (
        backbone.process(make_frame_set(raised_cameras, a=0))
        for backbone in (stage, BackboneStage(settings, ["a"]))
    )
    assert moved[0].camera.mount_height_m == 3
    torch.testing.assert_close(concatenate_contexts(moved), concatenate_contexts(fresh))


def test_covered_camera_is_flagged_and_empty_frame_set_returns_no_features(tiny_settings):
    stage = BackboneStage(replace(tiny_settings, dense=True), CAMERAS)
    frames = make_frame_set(a=0).frames | {"b": Frame(CAMERAS["b"], 5, np.full((480, 640, 3), 9, np.uint8))}
    assert [camera_features.health for camera_features in stage.process(FrameSet(5, frames))] == [
        CameraHealth.OK,
        CameraHealth.COVERED,
    ]
    assert stage.process(FrameSet(6, {})) == []


def test_only_classes_with_ground_contact_are_accepted(tiny_settings):
    assert BackboneStage(tiny_settings, ["a"]).classes == ("person", "car")
    with pytest.raises(InputError, match=r"'clock'.*person, car"):
        BackboneStage(replace(tiny_settings, classes=("clock",)), ["a"])


def test_too_many_cameras_or_oversized_input_is_rejected_before_model_loading():
    with pytest.raises(InputError, match="at most 64"):
        BackboneStage(BackboneSettings(model="/missing"), [f"c{index}" for index in range(65)])
    with pytest.raises(InputError, match="at most 2048"):
        BackboneSettings(input_size=(4096, 4096))


def test_default_input_size_depends_on_the_aspect_ratio(tiny_settings):
    model = load_model(replace(tiny_settings, input_size=()), torch.device("cpu"))
    sizes = {
        (480, 640): (576, 768),
        (900, 1600): (576, 1024),
        (1920, 1088): (1024, 576),
        (375, 1242): (416, 1344),
    }
    assert {size: model.compute_input_size(*size) for size in sizes} == sizes


@pytest.mark.parametrize("brightness", [1.0, 0.1])
def test_detections_in_real_images_match_ground_truth_positions(data_directory, device, brightness):
    directory, frame_index = data_directory / "terrace", 1500
    cameras = load_rig(directory / "calibration.json").calibrated()
    settings = BackboneSettings(
        device=str(device), model=get_model_source(), dense=True, input_size=(384, 480)
    )
    images = [cv2.imread(str(directory / camera.name / f"{frame_index:06}.jpg")) for camera in cameras]
    frames = {
        camera.name: Frame(camera, 1, cv2.convertScaleAbs(pixels, alpha=brightness), "bgr8")
        for camera, pixels in zip(cameras, images, strict=True)
    }
    features = BackboneStage(settings, list(frames)).process(FrameSet(1, frames))
    result = FusionStage(FusionSettings(device=str(device), area=(-0.5, 7, -1.5, 9.5))).process(features)
    with (directory / "truth.csv").open() as file:
        true_positions = [
            (float(row["x"]), float(row["y"]))
            for row in csv.DictReader(file)
            if int(row["frame"]) == frame_index
        ]
    detected_positions = [
        (detection.x, detection.y) for detection in result.detections if detection.label == "person"
    ]
    assert 4 <= len(true_positions) <= len(detected_positions) <= len(true_positions) + (brightness < 1)
    assert all(
        min(math.dist(position, detected) for detected in detected_positions) < 0.5
        for position in true_positions
    )
