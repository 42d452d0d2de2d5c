"""Files from commit 800b42a must still open and give the same values. Never regenerate them.

- fitted.safetensors: `fit` for 1,000 steps on 300 frame sets of scene.py with depth. The channel counts were
  reduced to 8 and 16, the backbone started from random weights, and the true boxes replaced the teacher's.
- features_bag: the backbone's messages for the frames FRAME_INDICES. /fitted/features has that model's key
  frames and changed pixels. /default/features has a small random DETR's object layer and measured depth.
- expected.npz: `summarize_results` of the stages' output on a CPU. For the bag, it is the result of fusing
  the features before they were serialized.
- rig_version_1.yaml, camchain.yaml and mask.png: written by hand.
"""

import json
from collections import defaultdict

import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from safetensors import safe_open
from scipy.spatial.transform import Rotation

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception import DeltaNetwork
from delta_perception.backbone_stage import BackboneStage
from delta_perception.cameras import Frame, FrameSet, load_rig
from delta_perception.errors import InputError
from delta_perception.settings import BackboneSettings
from test.released import scene
from test.released.support import DATA_DIRECTORY, MODEL_PATH, REPOSITORY_ROOT, RIG_PATH, assert_contains

FRAME_INDICES = range(400, 404)
BOX_FIELDS = ("x", "y", "z", "length", "width", "height", "yaw", "score")
GRID_FIELDS = ("occupancy", "detection_map", "detection_grid", "coverage")
FUSION_OPTIONS = {
    "fitted": {"model": str(MODEL_PATH), "learned_free_space": True},
    "default": {"rig": str(RIG_PATH)},  # for its area
}


def build_frame_set(cameras, frame_index):
    stamp_ns = scene.START_NS + frame_index * scene.PERIOD_NS
    frames = {
        camera.name: Frame(camera, stamp_ns, scene.render_images(camera.name, frame_index)[0], "rgb8")
        for camera in cameras
    }
    return FrameSet(stamp_ns, frames)


def run_fitted_model(threshold_scale):
    cameras = load_rig(RIG_PATH).calibrated()[:2]
    options = {"model": str(MODEL_PATH), "device": "cpu", "threshold_scale": threshold_scale}
    backbone = BackboneStage(BackboneSettings(**options), [camera.name for camera in cameras])
    fusion = FusionStage(FusionSettings(learned_free_space=True, **options))
    return [fusion.process(backbone.process(build_frame_set(cameras, index))) for index in FRAME_INDICES]


def summarize_results(results):
    """Return arrays by name. A row of `boxes` is the frame's index and BOX_FIELDS."""
    detections = [
        (index, detection)
        for index, result in enumerate(results)
        for detection in sorted(result.detections, key=lambda detection: detection.x)
    ]
    return {
        "labels": np.array([detection.label for _, detection in detections]),
        "boxes": np.array(
            [[index, *(getattr(box, name) for name in BOX_FIELDS)] for index, box in detections]
        ),
    } | {name: np.stack([getattr(result, name) for result in results]) for name in GRID_FIELDS}


def assert_expected_results(results, case_name, box_tolerance=0.005, max_cell_fraction=0.005):
    """A cell differs if it is off by more than the rounding of a score."""
    actual = summarize_results(results)
    with np.load(DATA_DIRECTORY / "expected.npz") as arrays:
        expected = {name: arrays[f"{case_name}.{name}"] for name in actual}
    assert actual["labels"].tolist() == expected["labels"].tolist()
    box_errors = actual["boxes"] - expected["boxes"]
    yaw_column = 1 + BOX_FIELDS.index("yaw")
    box_errors[:, yaw_column] = np.sin(box_errors[:, yaw_column])  # these models' yaw has a period of pi
    np.testing.assert_allclose(box_errors, 0, atol=box_tolerance)
    for name in GRID_FIELDS:
        assert actual[name].shape == expected[name].shape
        tolerance = 1 if name.startswith("detection") else 0
        differing_count = np.sum(abs(actual[name].astype(int) - expected[name]) > tolerance)
        assert differing_count <= max_cell_fraction * expected[name].size, name


def read_metadata():
    with safe_open(MODEL_PATH, "np") as file:
        return file.metadata()


def read_features_messages(topic):
    """Deserialize with the current msg/ definitions, as a node does when the bag is played."""
    typestore = get_typestore(Stores.ROS2_JAZZY)
    for path in sorted((REPOSITORY_ROOT / "msg").glob("*.msg")):
        typestore.register(get_types_from_msg(path.read_text(), f"delta_perception/msg/{path.stem}"))
    with AnyReader([DATA_DIRECTORY / "features_bag"]) as reader:
        return [
            typestore.deserialize_cdr(data, connection.msgtype)
            for connection, _, data in reader.messages(reader.topics[topic].connections)
        ]


def decode_features(messages):
    """Return a CameraFeatures for each message. This is the directory's only use of an internal name."""
    from delta_perception.ros.features_message import FeaturesReader

    return list(map(FeaturesReader().read, messages))


def test_model_file_has_released_metadata():
    metadata = read_metadata()
    expected = {"format": "delta_perception", "version": "1", "architecture": "lift_splat"}
    assert expected.items() <= metadata.items()
    assert_contains(metadata, "description checksum")
    assert_contains(json.loads(metadata["description"]), "settings thresholds rig notes")


def test_fitted_model_gives_expected_results_without_thresholds():
    results = run_fitted_model(threshold_scale=0)
    assert_expected_results(results, "fitted_exact")
    assert results[-1].obstacles.shape == (np.sum(results[-1].occupancy == 100), 3)
    assert_contains(dir(results[-1]), "scan")


def test_fitted_model_applies_every_stored_threshold(monkeypatch):
    """Loading ignores thresholds of unknown layers, so a renamed module would silently lose its own."""
    applied_thresholds = {}
    original_call = DeltaNetwork.__call__

    def record_thresholds(network, *arguments, **options):
        applied_thresholds[id(network)] = json.loads(network.thresholds.to_json())
        return original_call(network, *arguments, **options)

    monkeypatch.setattr(DeltaNetwork, "__call__", record_thresholds)
    results = run_fitted_model(threshold_scale=1)
    stored_thresholds = json.loads(read_metadata()["description"])["thresholds"]
    for name in ("image_half", "bev_half"):
        stored = stored_thresholds[name]
        assert any(stored["layers"].values())
        assert stored in [{key: applied[key] for key in stored} for applied in applied_thresholds.values()]
    # Rounding on another CPU can move a pixel across a threshold.
    assert_expected_results(results, "fitted_thresholds", box_tolerance=0.05, max_cell_fraction=0.02)


def test_fitted_model_rejects_camera_outside_stored_rig():
    camera = load_rig(RIG_PATH).calibrated()[2]
    backbone = BackboneStage(BackboneSettings(model=str(MODEL_PATH), device="cpu"), [camera.name])
    frame = Frame(camera, scene.START_NS, scene.render_images("east", 0)[0], "rgb8")
    with pytest.raises(InputError, match="allow_other_rig"):
        backbone.process(FrameSet(scene.START_NS, {camera.name: frame}))


@pytest.mark.parametrize("model_name", FUSION_OPTIONS)
def test_stored_features_fuse_to_expected_results(model_name):
    messages = read_features_messages(f"/{model_name}/features")
    features_by_sequence = defaultdict(list)
    for message, features in zip(messages, decode_features(messages), strict=True):
        features_by_sequence[message.sequence].append(features)
    fusion = FusionStage(FusionSettings(device="cpu", threshold_scale=0, **FUSION_OPTIONS[model_name]))
    results = [fusion.process(features) for features in features_by_sequence.values()]
    assert_expected_results(results, f"{model_name}_features")


def test_version_1_rig_file_gives_expected_calibration(scene_bag):
    """`make-bag` writes the rig's intrinsics to camera_info and its extrinsics to /tf_static."""
    assert tuple(load_rig(RIG_PATH).names) == ("east", "south", "masked", "fisheye")
    with AnyReader([scene_bag]) as reader:
        messages = {
            connection.topic: reader.deserialize(data, connection.msgtype)
            for connection, _, data in reader.messages()
        }
    stamped_transforms = {stamped.child_frame_id: stamped for stamped in messages["/tf_static"].transforms}
    sine, cosine = np.sin(np.radians([35, 68])), np.cos(np.radians([35, 68]))
    south_axis = (cosine[0] * cosine[1], cosine[0] * sine[1], -sine[0])
    rational_coefficients = (-0.2, 0.05, 0.001, 0.002, 0.003, 0.01, 0.02, 0.03)
    # fx, fy, cx and cy; the distortion model and its coefficients; the position; the optical axis.
    expected_cameras = {
        "south": ((106, 106, 63.5, 47.5), "plumb_bob", (0,) * 5, (-1.8, -4.4, 3), south_axis),
        "masked": (
            (90, 91, 62, 48),
            "rational_polynomial",
            rational_coefficients,
            (0.5, 0.25, 1.5),
            (1, 0, 0),
        ),
        "fisheye": ((60, 61, 63, 47), "equidistant", (0.01, 0.02, -0.003, 0.004), (-0.5, 0.75, 2), (0, 1, 0)),
    }
    for name, (intrinsics, distortion_model, coefficients, position, axis) in expected_cameras.items():
        info = messages[f"/{name}/camera_info"]
        assert (info.width, info.height, info.distortion_model) == (128, 96, distortion_model)
        assert info.k[[0, 4, 2, 5]] == pytest.approx(intrinsics)
        assert info.d == pytest.approx(coefficients)
        stamped = stamped_transforms[info.header.frame_id]
        translation, rotation = stamped.transform.translation, stamped.transform.rotation
        assert stamped.header.frame_id == "world"
        assert (translation.x, translation.y, translation.z) == pytest.approx(position)
        rotation_matrix = Rotation.from_quat([rotation.x, rotation.y, rotation.z, rotation.w]).as_matrix()
        assert rotation_matrix[:, 2] == pytest.approx(axis, abs=1e-9)
