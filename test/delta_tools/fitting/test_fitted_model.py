"""Runs a small fitted model through both stages, on colour images only."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.result import FREE, OCCUPIED, UNKNOWN
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import FrameSet
from delta_perception.errors import InputError
from delta_perception.interfaces import build_bag_message, serialize_message
from delta_perception.ros.features_message import FEATURES_TYPE, FeaturesReader, FeaturesWriter
from delta_tools.evaluation.ground_truth import to_ground_points
from delta_tools.metrics.objects import GroundPoint, ObjectMetrics
from test.delta_tools.fitting.rigs import UNSEEN_RIG, create_pipeline, create_stages
from test.support.simulated_rig import degrade_images, make_look_at_camera


def run_stages(backbone, fusion, frame_set):
    return fusion.process(backbone.process(frame_set))


def assert_results_close(result, expected):
    assert abs(result.detection_grid.astype(int) - expected.detection_grid).max() <= 4
    assert (result.occupancy != expected.occupancy).mean() < 0.02
    assert np.array_equal(result.coverage, expected.coverage)


def test_fitted_model_passes_held_out_checks(fit_result):
    model_file, report = fit_result
    assert report.failed_checks == []
    assert report.has_free_space
    assert model_file.thresholds["image_half"].input > 0


def test_objects_obstacles_and_floor_are_detected_on_unseen_layout(model_path, device):
    backbone, fusion = create_stages(model_path, device)
    footprints, occupancy = [], []
    with closing(ObjectMetrics(0.4)) as metrics:
        for frame in range(24):
            result = run_stages(backbone, fusion, UNSEEN_RIG.render_frame_set(frame))
            metrics.add_frame(
                to_ground_points(result),
                [GroundPoint("crate", label.x, label.y) for label in UNSEEN_RIG.get_labels(frame)],
            )
            footprints.append(UNSEEN_RIG.compute_footprints(frame, result.grid))
            occupancy.append(result.occupancy)
        assert metrics.get_summary()["moda"] > 0.6
    footprints, occupancy = np.array(footprints), np.array(occupancy)
    assert (occupancy[footprints] == FREE).mean() < 0.01
    assert (occupancy[footprints] == OCCUPIED).mean() > 0.8
    assert (occupancy[~footprints] == FREE).mean() > 0.6


def make_faulty_frame_set(frame):
    """Return a frame set in which one camera is late, missing or covered, or after a clock jump."""
    frame_set = UNSEEN_RIG.render_frame_set(frame)
    south_frame = frame_set.frames["south"]
    if frame in (4, 7, 8, 9, 10):
        del frame_set.frames["south"]
    if frame == 13:
        frame_set.frames["south"] = replace(south_frame, pixels=np.full_like(south_frame.pixels, 90))
    return replace(frame_set, after_jump=frame == 17)


def test_fused_graph_equals_dense_model_under_camera_faults(model_path, device):
    pipeline, reference = (
        create_pipeline(model_path, device, threshold_scale=0),
        create_stages(model_path, device, dense=True),
    )
    is_fused = []
    for frame in range(20):
        frame_set = make_faulty_frame_set(frame)
        assert_results_close(pipeline.process(frame_set).result, run_stages(*reference, frame_set))
        is_fused.append(pipeline.fused_graph.is_enabled)
    assert is_fused[:7] == [True] * 7
    assert not is_fused[10]
    assert not is_fused[13]
    assert is_fused[-1]


def test_separate_stages_equal_dense_model_when_frames_are_not_fused(model_path, device):
    backbone, fusion = create_stages(model_path, device, threshold_scale=0)
    reference = create_stages(model_path, device, dense=True)
    for frame in range(20):
        frame_set = make_faulty_frame_set(frame)
        if frame == 11:
            fusion.reset()
        features, expected = backbone.process(frame_set), run_stages(*reference, frame_set)
        if frame not in (2, 15):
            assert_results_close(fusion.process(features), expected)


def test_backbone_stage_does_not_run_decoder(model_path, monkeypatch):
    pipeline = create_pipeline(model_path, "cpu")
    for frame in range(2):
        pipeline.process(UNSEEN_RIG.render_frame_set(frame))
    monkeypatch.setattr(pipeline.fusion.decoder, "network", None)
    assert len(pipeline.backbone.process(UNSEEN_RIG.render_frame_set(2))) == len(UNSEEN_RIG.cameras)


def test_serialized_features_give_same_grids_with_bounded_message_size(model_path, device):
    backbone, fusion = create_stages(model_path, device)
    fusion.scale_thresholds(0)  # otherwise the two heads would ignore different changes after the lost frame
    remote_fusion, writer, reader = FusionStage(fusion.settings), FeaturesWriter(), FeaturesReader()
    sizes = []
    for frame in range(12):
        features = backbone.process(UNSEEN_RIG.render_frame_set(frame))
        fields = [writer.encode_features(camera_features, 1.0) for camera_features in features]
        sizes.append(len(serialize_message(FEATURES_TYPE, fields[0])))
        expected = fusion.process(features)
        if frame != 3:  # simulate a dropped message
            received = [
                reader.read(build_bag_message(FEATURES_TYPE, message_fields)) for message_fields in fields
            ]
            result = remote_fusion.process(received)
            assert (result.occupancy != expected.occupancy).mean() < 0.003
            assert abs(result.detection_grid.astype(int) - expected.detection_grid).mean() < 0.5
    assert sizes[0] >= max(sizes) / 1.2


def test_no_cell_is_free_without_learned_free_space(model_path):
    result = run_stages(
        *create_stages(model_path, "cpu", dense=True, learned_free_space=False),
        UNSEEN_RIG.render_frame_set(0),
    )
    assert set(np.unique(result.occupancy)) == {UNKNOWN, OCCUPIED}


def test_cells_covered_only_by_missing_camera_are_unknown(model_path):
    backbone, fusion = create_stages(model_path, "cpu", dense=True)
    initial_result, frame_set = (
        run_stages(backbone, fusion, UNSEEN_RIG.render_frame_set(0)),
        UNSEEN_RIG.render_frame_set(20),
    )
    single_camera_result = run_stages(
        backbone, fusion, FrameSet(frame_set.stamp_ns, {"east": frame_set.frames["east"]})
    )
    uncovered = single_camera_result.coverage == 0
    assert (initial_result.occupancy[uncovered] == FREE).any()
    assert (single_camera_result.occupancy[uncovered] == UNKNOWN).all()


def test_frozen_camera_stops_contributing_free_space(model_path):
    backbone, fusion = create_stages(model_path, "cpu", dense=True)
    frames, has_free = [UNSEEN_RIG.render_frame_set(frame) for frame in range(7)], []
    for frame, frame_set in enumerate(frames):
        frozen_frames = {
            name: replace(camera_frame, stamp_ns=frame_set.stamp_ns)
            for name, camera_frame in frames[min(frame, 3)].frames.items()
        }
        has_free.append(
            (
                run_stages(backbone, fusion, FrameSet(frame_set.stamp_ns, frozen_frames)).occupancy == FREE
            ).any()
        )
    assert has_free == [True] * 6 + [False]


@pytest.mark.parametrize(("brightness", "noise"), [(0, 4), (0, 8), (0.06, 2), (0.12, 4)])
def test_dark_images_give_only_unknown_cells(model_path, brightness, noise):
    result = run_stages(
        *create_stages(model_path, "cpu", dense=True),
        degrade_images(UNSEEN_RIG.render_frame_set(0), brightness, noise),
    )
    assert (result.occupancy == UNKNOWN).all()
    assert result.left_out.keys() == {"east", "south"}


def test_dark_camera_stays_active_without_learned_free_space(model_path):
    dark_frame_set = degrade_images(UNSEEN_RIG.render_frame_set(0), 0.2, 0.5, level=0)
    assert run_stages(
        *create_stages(model_path, "cpu", dense=True, learned_free_space=False), dark_frame_set
    ).detections


@pytest.mark.parametrize(("noise", "level"), [(16, 120), (24, 160)])
def test_bright_noise_is_not_classified_as_floor(model_path, noise, level):
    backbone, fusion = create_stages(model_path, "cpu", dense=True)
    footprint_states = []
    for frame in range(0, 96, 6):
        result = run_stages(
            backbone, fusion, degrade_images(UNSEEN_RIG.render_frame_set(frame), 0, noise, level)
        )
        footprint_states += result.occupancy[UNSEEN_RIG.compute_footprints(frame, result.grid)].tolist()
    assert footprint_states.count(FREE) < 0.05 * len(footprint_states)


def test_blurred_obstacles_are_not_classified_as_floor(model_path):
    backbone, fusion = create_stages(model_path, "cpu", dense=True)
    footprint_states, free_cell_count = [], 0
    for frame in range(0, 96, 6):
        result = run_stages(
            backbone, fusion, degrade_images(UNSEEN_RIG.render_frame_set(frame), 1, 1.5, blur=3)
        )
        footprint_states += result.occupancy[UNSEEN_RIG.compute_footprints(frame, result.grid)].tolist()
        free_cell_count += (result.occupancy == FREE).sum()
    assert footprint_states.count(FREE) < 0.02 * len(footprint_states) < free_cell_count


def test_unseen_obstacle_type_is_not_free(model_path):
    """Paste a striped patch, which simulates a pallet, into every image."""
    backbone, fusion = create_stages(model_path, "cpu", dense=True)
    empty_frame_set = replace(UNSEEN_RIG, object_count=0).render_frame_set(0)
    features = backbone.process(empty_frame_set)
    initial_result = fusion.process(features)
    cell = initial_result.grid.compute_cell_indices(np.zeros(2))
    for camera_features in features:
        column, row = camera_features.camera.project_points(np.zeros(3)).round().astype(int)
        pixels = empty_frame_set.frames[camera_features.camera.name].pixels.copy()
        pixels[row - 12 : row + 8, column - 12 : column + 12] = np.tile(
            [[[190, 150, 90]], [[70, 50, 30]]], (10, 1, 1)
        )
        empty_frame_set.frames[camera_features.camera.name] = replace(
            empty_frame_set.frames[camera_features.camera.name], pixels=pixels
        )
    assert initial_result.occupancy.flat[cell] == FREE
    assert run_stages(backbone, fusion, empty_frame_set).occupancy.flat[cell] != FREE


def test_free_space_is_rejected_for_model_not_trained_on_it(fit_result, tmp_path):
    model_file, path = fit_result[0], tmp_path / "model.safetensors"
    head_settings = model_file.settings["head_settings"] | {"free_space": False}
    replace(model_file, settings=model_file.settings | {"head_settings": head_settings}).write(path)
    for settings in (FusionSettings(model=str(path)), FusionSettings()):
        with pytest.raises(InputError, match="has not learned free space"):
            FusionStage(replace(settings, learned_free_space=True, device="cpu"))


def test_different_rig_is_rejected(model_path):
    backbone, _ = create_stages(model_path, "cpu", dense=True)
    with pytest.raises(InputError, match="unlike every camera"):
        backbone.prepare_cameras(
            [make_look_at_camera("east", (4.6, 1.6, 2.0), (0, 0, 0), UNSEEN_RIG.image_size)]
        )


@pytest.mark.gpu
def test_frame_replays_one_cuda_graph(model_path, monkeypatch):
    pipeline = create_pipeline(model_path, "cuda")
    static_frame_set = UNSEEN_RIG.render_frame_set(0)
    for _ in range(5):
        pipeline.process(static_frame_set)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    pipeline.process(static_frame_set)
    assert len(replays) == 1
