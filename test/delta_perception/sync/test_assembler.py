import pytest
from hypothesis import given
from hypothesis import strategies as st

from delta_perception.sync.assembler import QUEUE_LENGTH, FrameSetAssembler

MS = 1_000_000
START_MS = 100_000


def assemble_sets(arrivals, cameras="ab"):
    """Return (release time, {camera: stamp}, after_jump) per set, for `arrivals` of (now, camera, stamp).

    Times and stamps are in ms.
    """
    assembler, frame_sets = FrameSetAssembler(cameras, max_wait_s=1.0), []
    for now, camera, stamp in sorted(arrivals):
        completed = assembler.add_frame(camera, (START_MS + stamp) * MS, stamp, now * MS)
        frame_sets += [(now, frame_set.frames, frame_set.after_jump) for frame_set in completed]
    return frame_sets + [(None, frame_set.frames, frame_set.after_jump) for frame_set in assembler.flush()]


def make_arrivals(camera, stamps, delay=0):
    return [(stamp + delay, camera, stamp) for stamp in stamps]


def test_frame_set_is_released_on_its_last_frame():
    frame_sets = assemble_sets(
        make_arrivals("a", range(0, 200, 40)) + make_arrivals("b", range(7, 200, 40), delay=3)
    )
    assert frame_sets == [(stamp + 10, {"a": stamp, "b": stamp + 7}, False) for stamp in range(0, 200, 40)]


def test_slow_camera_does_not_delay_a_fast_camera():
    frame_sets = assemble_sets(
        make_arrivals("a", range(0, 1200, 40)) + make_arrivals("b", range(0, 1200, 120), delay=2)
    )
    assert [frames["a"] for _, frames, _ in frame_sets] == list(range(0, 1200, 40))
    assert [frames["b"] for _, frames, _ in frame_sets if "b" in frames] == list(range(0, 1200, 120))
    assert all(release_time - frames["a"] <= 2 for release_time, frames, _ in frame_sets[4:])


def test_lost_frame_is_not_replaced_by_the_next_frame():
    frame_sets = assemble_sets(
        make_arrivals("a", range(0, 240, 40)) + make_arrivals("b", [0, 40, 80, 160, 200])
    )
    assert [frames.get("b") for _, frames, _ in frame_sets] == [0, 40, 80, None, 160, 200]


def test_inactive_camera_is_skipped_until_it_resumes():
    frame_sets = assemble_sets(
        make_arrivals("a", range(0, 2000, 40))
        + make_arrivals("b", [0, 40, 80, *range(1600, 2000, 40)], delay=2)
    )
    assert all(release_time == frames["a"] for release_time, frames, _ in frame_sets[10:40])
    assert all(frames["a"] == frames["b"] for _, frames, _ in frame_sets[-8:])


def test_high_latency_camera_is_still_included():
    frame_sets = assemble_sets(
        make_arrivals("a", range(0, 2000, 40)) + make_arrivals("b", range(0, 1900, 40), delay=100)
    )
    assert all(
        release_time == frames["a"] and frames["a"] - frames["b"] <= 120
        for release_time, frames, _ in frame_sets[20:45]
    )


def test_lock_step_and_replay_give_the_same_frame_sets():
    stamps = range(0, 160, 16)
    slow_arrivals = [
        (stamp * 125 + delay, camera, stamp) for stamp in stamps for camera, delay in (("a", 0), ("b", 300))
    ]
    assert [frame_set[1] for frame_set in assemble_sets(slow_arrivals)] == [
        frame_set[1] for frame_set in assemble_sets(make_arrivals("a", stamps) + make_arrivals("b", stamps))
    ]


def test_single_invalid_stamp_is_dropped_without_side_effects():
    invalid_arrivals = [(81, "a", -START_MS), (121, "a", 9_000_000), (161, "b", -50_000), (162, "b", 160)]
    valid_arrivals = make_arrivals("a", range(0, 400, 40)) + make_arrivals("b", range(0, 400, 40))
    assert assemble_sets(valid_arrivals + invalid_arrivals) == assemble_sets(valid_arrivals)


def test_looping_bag_resets_the_assembler():
    single_pass = make_arrivals("a", range(0, 3000, 40)) + make_arrivals("b", range(0, 3000, 40))
    frame_sets = assemble_sets(
        single_pass + [(now + 3000, camera, stamp) for now, camera, stamp in single_pass]
    )
    assert [frames for _, frames, after_jump in frame_sets if after_jump] == [{"a": 0, "b": 0}]
    assert len(frame_sets) == 150


def test_camera_on_a_different_clock_does_not_reset_the_assembler():
    frame_sets = assemble_sets(
        make_arrivals("a", range(0, 800, 40)) + [(now, "b", now - 60_000) for now in range(200, 800, 40)]
    )
    assert [(frames, after_jump) for _, frames, after_jump in frame_sets] == [
        ({"a": stamp}, False) for stamp in range(0, 800, 40)
    ]


@pytest.mark.parametrize("gap", [400, 3000, 60_000])
@pytest.mark.parametrize("cameras", ["a", "abcd"])
@pytest.mark.parametrize("in_real_time", [True, False])
def test_gap_in_all_streams_drops_no_frame(gap, cameras, in_real_time):
    stamps = [*range(0, 400, 40), *range(400 + gap, 800 + gap, 40)]
    arrivals = [
        (stamp if in_real_time else 40 * index, camera, stamp)
        for index, stamp in enumerate(stamps)
        for camera in cameras
    ]
    assert [frames for _, frames, _ in assemble_sets(arrivals, cameras)] == [
        dict.fromkeys(cameras, stamp) for stamp in stamps
    ]


def test_synchronized_cameras_share_frame_sets_at_an_irregular_rate():
    stamps = [0, 400, 600, 1000, 1400, 1440, 1800, 2000]
    frame_sets = assemble_sets(make_arrivals("a", stamps) + make_arrivals("b", stamps))
    assert [frames for _, frames, _ in frame_sets] == [{"a": stamp, "b": stamp} for stamp in stamps]


def test_single_future_stamp_does_not_stall_the_assembler():
    valid_arrivals = make_arrivals("a", range(0, 400, 40)) + make_arrivals("b", range(0, 400, 40))
    assert assemble_sets([*valid_arrivals, (130, "a", 3000)]) == assemble_sets(valid_arrivals)


@pytest.mark.parametrize(("offset", "cause"), [(2000, "ahead of"), (-2000, "behind"), (37_000, "ahead of")])
@pytest.mark.parametrize("offset_camera", "ac")
def test_camera_with_a_clock_offset_is_reported_and_excluded(offset, cause, offset_camera):
    assembler, frame_sets = FrameSetAssembler("abc", 1.0), []
    for now in range(0, 1200, 40):
        for camera in "abc":
            frame_sets += assembler.add_frame(
                camera, (START_MS + now + offset * (camera == offset_camera)) * MS, now, now * MS
            )
    [(name, fault)] = assembler.get_stamp_faults().items()
    assert name == offset_camera
    assert f"{abs(offset) / 1000:.1f} s {cause}" in fault
    assert [frame_set.frames for frame_set in frame_sets[-15:]] == [
        dict.fromkeys(set("abc") - {offset_camera}, now) for now in range(600, 1200, 40)
    ]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-20, 60), st.integers(0, 50)), max_size=80))
def test_every_frame_is_released_once_or_dropped_and_queues_are_bounded(steps):
    assembler, stamps, now, released_items, last_stamp = (
        FrameSetAssembler("abc", 1.0),
        dict.fromkeys("abc", START_MS),
        0,
        [],
        0,
    )
    for index, (camera, step, delay) in enumerate(steps):
        stamps[camera], now = stamps[camera] + step, now + delay
        for frame_set in assembler.add_frame(camera, stamps[camera] * MS, index, now * MS):
            assert frame_set.stamp_ns > last_stamp
            released_items, last_stamp = released_items + list(frame_set.frames.values()), frame_set.stamp_ns
        assert 0 <= index + 1 - len(released_items) - assembler.drop_counts.total() <= 3 * QUEUE_LENGTH
    assert len(set(released_items)) == len(released_items)
