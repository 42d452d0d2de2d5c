"""The CUDA implementation of the default model's head must match the CPU implementation."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from bev_fusion.decoders.detection2d.object_kernels import KERNEL_SOURCES
from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception.cuda import compile_kernel
from delta_perception.features import CameraHealth
from test.support.scenes import SECOND_NS, make_car, make_features, make_person, make_rectified_camera


@pytest.mark.parametrize("architecture", ["sm_80", "sm_87", "sm_89", "sm_90", "sm_120"])
def test_object_kernels_compile(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for source in KERNEL_SOURCES:
        assert source.name.encode() in compile_kernel(source, architecture)


def make_crowd_features(cameras, centre, frame_index):
    """Return features in which each camera misses some people, and observes the rest with position noise."""
    random, features = np.random.default_rng(frame_index), []
    positions = random.uniform(-5, 5, (14 * (frame_index != 2), 2)) + centre
    for camera in cameras:
        observed = positions[random.random(len(positions)) < 0.8]
        objects = [make_person(*position) for position in observed + random.normal(0, 0.1, observed.shape)]
        objects += [make_car(*(centre + 5.5), along_x=True)] * (frame_index % 2)
        options = {"stamp_ns": (frame_index + 1) * SECOND_NS, "probability": random.uniform(0.8, 0.99)}
        features.append(make_features(camera, objects, **options))
    return [replace(features[0], health=CameraHealth(frame_index % 2)), *features[1:]]


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "offset"), [(2, 0.0), (7, 400_000.1)])
def test_gpu_detections_match_cpu_detections(count, offset):
    centre, angles = np.array([offset, -offset / 3]), np.linspace(0, 2 * np.pi, count, endpoint=False)
    cameras = [
        make_rectified_camera(
            f"c{index}",
            (*(centre - 11 * np.array([np.cos(angle), np.sin(angle)])), 2 + index),
            np.degrees(angle),
            25,
        )
        for index, angle in enumerate(angles)
    ]
    area = tuple((centre[:, None] + [(-4.5, 7), (-6, 7)]).ravel())
    stages = [FusionStage(FusionSettings(device=name, area=area, min_score=0.3)) for name in ("cpu", "cuda")]
    results = [
        [stage.process(make_crowd_features(cameras, centre, frame_index)) for stage in stages]
        for frame_index in range(5)
    ]
    assert sum(len(expected.detections) for expected, _ in results) > 25
    for expected, actual in results:  # a later frame must not overwrite an earlier result
        actual_rows, expected_rows = (
            sorted(map(astuple, result.detections)) for result in (actual, expected)
        )
        assert [row[0] for row in actual_rows] == [row[0] for row in expected_rows]
        np.testing.assert_allclose(
            [row[1:] for row in actual_rows], [row[1:] for row in expected_rows], atol=1e-3, rtol=0
        )
        assert [box.score for box in actual.detections] == sorted(
            (row[-1] for row in actual_rows), reverse=True
        )
        assert abs(actual.detection_grid.astype(int) - expected.detection_grid).max() <= 1
        assert (actual.detection_map != expected.detection_map).sum() <= 2
