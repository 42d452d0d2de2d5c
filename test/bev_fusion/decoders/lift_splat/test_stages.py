from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from bev_fusion.decoders.lift_splat import decoder
from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneStage
from delta_perception.cameras import Frame, FrameSet
from delta_perception.errors import InputError
from delta_perception.geometry.odometry import Odometry
from delta_perception.settings import BackboneSettings
from test.support.lift_splat_models import TINY_VOXELS, make_tiny_lift_splat, write_tiny_lift_splat
from test.support.scenes import SECOND_NS, make_camera

CAMERAS = {"front": make_camera("front"), "back": make_camera("back", yaw=180)}
# A released file format, with thresholds keyed by layer name. Do not regenerate this file.
VERSION_1 = Path(__file__).with_name("version_1.safetensors")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_lift_splat(tmp_path_factory.mktemp("model") / "tiny.safetensors"))


def make_frame_set(second, **square_columns):
    """Return a frame per camera: a fixed background with a white square at its `square_columns` entry."""
    frames = {}
    for name, column in square_columns.items():
        pixels = cv2.resize(
            np.random.default_rng(len(name)).integers(0, 256, (6, 8, 3), np.uint8), (640, 480)
        )
        pixels[300:360, column : column + 60] = 255
        frames[name] = Frame(CAMERAS[name], second * SECOND_NS, pixels)
    return FrameSet(second * SECOND_NS, frames)


def make_stages(model, device="cpu", dense=True, classes=(), **fusion_settings):
    shared_settings = {"model": str(model), "device": str(device), "dense": dense}
    return (
        BackboneStage(BackboneSettings(classes=classes, **shared_settings), CAMERAS),
        FusionStage(FusionSettings(min_score=0.3, **shared_settings, **fusion_settings)),
    )


def run_stages(stage_pair, frames):
    return stage_pair[1].process(stage_pair[0].process(frames))


def test_engine_matches_the_dense_model_and_masks_cover_every_change(model, device):
    (backbone, fusion), dense_stages = make_stages(model, device, dense=False), make_stages(model, device)
    sets = [{"front": 0, "back": 0}, {"front": 40, "back": 0}, {"front": 80}, {"front": 80, "back": 300}]
    previous_values, changed_fractions, grids = {}, [], []
    for second, square_columns in enumerate([*sets, sets[-1]], 1):
        output = backbone.encode_frames(make_frame_set(second, **square_columns))
        features = output.features
        for camera_features in features:
            [layer] = camera_features.layers
            values = torch.cat([layer.depth.permute(1, 2, 0), layer.context], 2)
            if layer.changed is not None:
                assert torch.equal(
                    values[~layer.changed], previous_values[camera_features.camera.name][~layer.changed]
                )
                changed_fractions.append(layer.changed.float().mean().item())
            previous_values[camera_features.camera.name] = values
        actual, expected = (
            fusion.process(features),
            run_stages(dense_stages, make_frame_set(second, **square_columns)),
        )
        assert actual.cameras == tuple(sorted(square_columns))
        np.testing.assert_allclose(actual.detection_grid.astype(int), expected.detection_grid, atol=2)
        grids.append(actual.detection_grid)
    assert 0 < changed_fractions[0] < 1
    assert (changed_fractions[-1], output.work_share) == (0, 0)
    assert abs(grids[0].astype(int) - grids[1]).max() > 2
    assert actual.detections
    assert set(np.unique(actual.occupancy)) == {-1, 100}


def test_in_process_pooling_reads_the_backbone_buffers_without_a_copy(model, device, monkeypatch):
    backbone, fusion = make_stages(model, device)
    features, stack_tensors, batches = (
        backbone.process(make_frame_set(1, front=0, back=0)),
        decoder._stack_tensors,
        [],
    )
    monkeypatch.setattr(
        decoder, "_stack_tensors", lambda *arguments: batches.append(stack_tensors(*arguments)) or batches[-1]
    )
    in_process_result = fusion.process(features)
    [back] = features[1].layers
    assert [batch.data_ptr() for batch in batches] == [back.depth.data_ptr(), back.context.data_ptr()]
    assert back.depth.dtype == (torch.float16 if device.type == "cuda" else torch.float32)
    received = [
        transform_layer(camera_features, lambda values: values.cpu().clone()) for camera_features in features
    ]
    assert fusion.process(received).detections == in_process_result.detections


def transform_layer(features, transform):
    [layer] = features.layers
    return replace(
        features, model_layer=replace(layer, depth=transform(layer.depth), context=transform(layer.context))
    )


def test_no_detections_in_cells_covered_only_by_an_inactive_camera(model):
    stage_pair = make_stages(model)
    both, front = (
        run_stages(stage_pair, make_frame_set(1, front=0, back=0)),
        run_stages(stage_pair, make_frame_set(2, front=0)),
    )
    uncovered = ((both.coverage > 0) & (front.coverage == 0)).ravel()

    def count_uncovered_detections(result):
        return uncovered[
            result.grid.compute_cell_indices(
                np.array([(detection.x, detection.y) for detection in result.detections])
            )
        ].sum()

    assert count_uncovered_detections(both) > 0 == count_uncovered_detections(front)


def test_older_frame_is_motion_compensated_up_to_the_translation_limit(model, device):
    backbone, fusion = make_stages(model, device)
    front, back = backbone.process(make_frame_set(1, front=0, back=0))
    static_grid = fusion.process([front, back]).detection_grid.astype(int)

    def fuse_translated_features(distance_m):
        older = replace(back, stamp_ns=SECOND_NS - 40_000_000, odometry=make_odometry(0))
        return fusion.process([replace(front, odometry=make_odometry(distance_m)), older])

    compensated = fuse_translated_features(1.25)
    assert (compensated.cameras, fuse_translated_features(3).cameras) == (("back", "front"), ("front",))
    pose = make_camera(position=(-1.25, 0, 2.5), yaw=180).ground_from_camera
    expected = fusion.process([front, replace(back, camera=replace(back.camera, ground_from_camera=pose))])
    np.testing.assert_allclose(compensated.detection_grid.astype(int), expected.detection_grid, atol=1)
    assert abs(static_grid - compensated.detection_grid).max() > 10


def make_odometry(distance_m):
    return Odometry("odom", distance_m, 0.0, 0.0, 0.0)


def test_area_and_classes_select_a_subset_of_the_model_output(model):
    frames = make_frame_set(1, front=0, back=0)
    full, selected = (
        run_stages(make_stages(model), frames),
        run_stages(make_stages(model, classes=("car",), area=(0.2, 99, -3, 4)), frames),
    )
    assert (selected.grid.x_min, selected.grid.x_max, selected.grid.y_min, selected.grid.y_max) == (
        0,
        12,
        -3,
        4,
    )
    np.testing.assert_array_equal(selected.detection_grid, full.detection_grid[1:, 14:28, 24:])
    assert [detection for detection in full.detections if detection.x >= 0 and -3 <= detection.y < 4]
    assert (selected.classes, selected.detections) == (("car",), ())
    people = run_stages(make_stages(model, classes=("person",), area=(0.2, 99, -3, 4)), frames).detections
    assert list(people) == [
        detection for detection in full.detections if detection.x >= 0 and -3 <= detection.y < 4
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"area": (50, 60, 0, 1)}, "outside"),
        ({"cell_size_m": 0.1}, "0.5 m"),
        ({"classes": ("cat",)}, "'car'"),
    ],
)
def test_settings_incompatible_with_the_model_are_rejected(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        make_stages(model, **settings)


def test_features_of_another_model_or_with_nan_are_rejected(model, tmp_path):
    backbone, fusion = make_stages(model)
    features = backbone.process(make_frame_set(1, front=0))
    other = make_stages(write_tiny_lift_splat(tmp_path / "other", TINY_VOXELS))[1]
    for stage in (other, FusionStage(FusionSettings(device="cpu"))):
        with pytest.raises(InputError, match=f"{backbone.model_hash}.*same model file"):
            stage.process(features)
    with pytest.raises(InputError, match="not finite"):
        fusion.process([transform_layer(features[0], lambda values: values * np.nan)])


@pytest.mark.parametrize("change", [{"head": "other"}, {"picture": "other"}, {"other": 1}])
def test_setting_from_a_newer_version_is_rejected(tmp_path, change):
    file = make_tiny_lift_splat()
    replace(file, settings=file.settings | change).write(tmp_path / "model")
    with pytest.raises(InputError, match=r"other.*newer"):
        make_stages(tmp_path / "model")


def test_tuned_version_1_file_reproduces_its_output_and_scales_thresholds():
    stage_pair = make_stages(VERSION_1, dense=False)
    result = run_stages(stage_pair, make_frame_set(1, front=0, back=0))
    top_detection = result.detections[0]
    assert (top_detection.x, top_detection.y, top_detection.score) == pytest.approx(
        (10.95, 1.15, 0.89), abs=0.02
    )
    work_fractions = []
    for second, scale in ((2, 0), (4, 4)):
        for stage in stage_pair:
            stage.scale_thresholds(scale)
        run_stages(stage_pair, make_frame_set(second, front=0, back=0))
        work_fractions.append(
            stage_pair[0].encode_frames(make_frame_set(second + 1, front=20, back=0)).work_share
        )
    assert work_fractions[0] > work_fractions[1]
