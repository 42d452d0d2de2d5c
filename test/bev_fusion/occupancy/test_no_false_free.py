"""Stale, frozen, covered and missing cameras never produce free space, and ego-motion is compensated."""

from dataclasses import replace

import numpy as np
import pytest

from delta_perception.geometry.odometry import Odometry
from test.bev_fusion.occupancy.test_free_space import FRONT, SMALL_INTRINSICS, sample_occupancy
from test.support.rooms import make_box, make_frame, make_random_image, render_depth
from test.support.scenes import SECOND_NS, make_camera

REAR = make_camera("rear", (-0.2, 0, 1.2), yaw=180, pitch=30, intrinsics=SMALL_INTRINSICS)
FLOOR_DEPTH, AHEAD, BEHIND, AREA = render_depth(FRONT), (2.05, 0.05), (-2.05, 0.05), (-6, 6, -3, 4)
PERIOD_NS = SECOND_NS // 10


def add_noise(values, seed, step):
    noise = np.random.default_rng(seed).integers(0, 3, values.shape) * step
    return np.where(values < 250, values + noise, values).astype(values.dtype)


def make_noisy_frame(frame_index, colour_seed, depth_seed):
    depth, pixels = (
        add_noise(FLOOR_DEPTH, depth_seed, 0.002),
        add_noise(make_random_image(FRONT), colour_seed, 1),
    )
    return make_frame(FRONT, depth, (frame_index + 1) * 2 * PERIOD_NS, pixels=pixels)


@pytest.mark.parametrize("frozen", ["colour", "depth"])
def test_frozen_camera_stops_clearing_is_reported_and_recovers(runner_factory, frozen):
    runner, results = runner_factory(frozen_after_s=1.0), []
    for frame_index in range(11):
        frozen_seed = frame_index if frame_index == 10 else min(frame_index, 3)
        results.append(
            runner(
                make_noisy_frame(
                    frame_index,
                    *((frozen_seed, frame_index) if frozen == "colour" else (frame_index, frozen_seed)),
                )
            )
        )
    assert [sample_occupancy(result, AHEAD)[0] for result in results] == [0] * 5 + [-1] * 5 + [0]
    assert ["repeats one image" in result.left_out.get("front", "") for result in results] == [False] * 8 + [
        True
    ] * 2 + [False]
    assert results[9].cameras == ()
    assert results[9].scan is None


@pytest.mark.parametrize(
    "stream",
    [
        lambda frame_index: make_noisy_frame(frame_index, frame_index, 0),
        lambda frame_index: replace(
            make_noisy_frame(frame_index, 0, 0), odometry=Odometry("odom", frame_index * 0.1, 0, 0, 0)
        ),
        lambda frame_index: make_noisy_frame(frame_index, frame_index, frame_index % 2),
        lambda frame_index: make_noisy_frame(frame_index, frame_index % 4, frame_index),
    ],
    ids=["with live colour", "during ego-motion", "two depth buffers", "four colour buffers"],
)
def test_camera_that_repeats_buffers_is_frozen_even_after_a_reset(runner_factory, stream):
    runner = runner_factory(frozen_after_s=0.5)
    results = [runner(stream(frame_index)) for frame_index in range(8)]
    runner.backbone.reset()
    results.append(runner(replace(stream(8), stamp_ns=PERIOD_NS)))
    assert [sample_occupancy(result, AHEAD)[0] for result in results[5:]] == [-1] * 4
    assert all("repeats one image" in result.left_out["front"] for result in results[-2:])
    assert sample_occupancy(runner(make_noisy_frame(1, 20, 20)), AHEAD) == [0]


def test_static_scene_is_not_reported_as_frozen(runner_factory):
    rendered, simulated, one_pixel_changes = (
        runner_factory(),
        runner_factory(frozen_after_s=0.0),
        runner_factory(),
    )
    for frame_index in range(16):
        changed_frame = make_noisy_frame(frame_index, min(frame_index, 3), frame_index)
        changed_frame.pixels[1, 1] = frame_index  # between the sampled pixels
        results = (
            rendered(make_noisy_frame(frame_index, 0, 0)),
            simulated(make_noisy_frame(frame_index, *[min(frame_index, 3)] * 2)),
            one_pixel_changes(changed_frame),
        )
    assert [sample_occupancy(result, AHEAD) for result in results] == [[0]] * 3


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (12, 2), (12, 9), (50, 12), (255, 0), (128, 3)])
def test_covered_camera_is_excluded_immediately(runner_factory, level, noise):
    runner = runner_factory()
    runner(make_frame(FRONT, FLOOR_DEPTH))
    covered = np.random.default_rng(0).normal(level, noise, (240, 320, 3)).clip(0, 255).astype(np.uint8)
    result = runner(make_frame(FRONT, FLOOR_DEPTH, SECOND_NS + PERIOD_NS, pixels=covered))
    assert (result.occupancy == -1).all()
    assert "uniform image" in result.left_out["front"]


@pytest.mark.parametrize("only_depth_stops", [False, True])
def test_free_space_expires_when_a_camera_stops_and_recovers_when_it_resumes(
    runner_factory, only_depth_stops
):
    runner, samples = runner_factory(("front", "rear"), AREA), []
    for frame_index, is_working in enumerate([True, False, False, False, True]):
        stamp_ns = SECOND_NS + frame_index * PERIOD_NS
        front = [make_frame(FRONT, FLOOR_DEPTH if is_working else None, stamp_ns)] * (
            is_working or only_depth_stops
        )
        samples.append(
            sample_occupancy(runner(*front, make_frame(REAR, FLOOR_DEPTH, stamp_ns)), AHEAD, BEHIND)
        )
    assert samples == [[0, 0]] * 3 + [[-1, 0], [0, 0]]


def test_input_timeout_and_reset_clear_all_evidence(runner_factory):
    runner = runner_factory(("front", "rear"), AREA, {"blind_radius_m": 1.5})
    result = runner(make_frame(FRONT, render_depth(FRONT, [make_box(3, 1, 0.3, 0.5)])))
    assert result.scan
    assert len(result.obstacles)
    unknown = runner.fusion.create_unknown_result(5)
    assert (unknown.scan, len(unknown.obstacles), unknown.occupancy.max()) == (None, 0, -1)
    runner.fusion.reset()
    assert sample_occupancy(runner(make_frame(REAR, FLOOR_DEPTH)), AHEAD, BEHIND) == [-1, 0]


def test_older_frame_is_motion_compensated_with_odometry(runner_factory):
    previous, current = Odometry("odom", 10, 5, 0, np.pi / 2), Odometry("odom", 10, 5.4, 0, np.pi / 2 + 0.2)
    result = runner_factory(("front", "rear"), AREA)(
        make_frame(FRONT, render_depth(FRONT, [make_box(3, 0.5, 0.02, 0.5)]), SECOND_NS, previous),
        make_frame(
            REAR, render_depth(REAR, [make_box(-3, 0.5, 0.02, 0.5)]), SECOND_NS + 2 * PERIOD_NS, current
        ),
    )
    position = complex(2.6, 0.5) * np.exp(-0.2j)
    assert sample_occupancy(
        result, (position.real, position.imag), (-2.995, 0.5), (3.0, 0.55), (1.55, -0.25)
    ) == [100, 100, 0, 0]
    assert abs(result.obstacles[result.obstacles[:, 0] > 0, :2] - (position.real, position.imag)).max() < 0.25
    assert result.odometry == current


@pytest.mark.parametrize(
    ("lag_ms", "max_speed", "is_active"), [(40, 1.0, True), (60, 1.0, False), (200, 0.0, True)]
)
def test_frame_without_odometry_is_excluded_beyond_half_a_cell_of_motion(
    runner_factory, lag_ms, max_speed, is_active
):
    front, rear = (replace(camera, ground_frame="base_link") for camera in (FRONT, REAR))
    runner = runner_factory(("front", "rear"), AREA, {"max_speed_m_s": max_speed})
    result = runner(make_frame(front, FLOOR_DEPTH), make_frame(rear, FLOOR_DEPTH, SECOND_NS + lag_ms * 10**6))
    assert sample_occupancy(result, AHEAD, BEHIND) == [0 if is_active else -1, 0]
    assert ("publish odometry" in result.left_out.get("front", "")) != is_active
