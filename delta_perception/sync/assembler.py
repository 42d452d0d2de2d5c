"""Groups the cameras' frames into frame sets. It reads no clock, so it is deterministic."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

QUEUE_LENGTH = 8
# Less than one period, so that the frame after a lost frame does not replace it.
WINDOW_PERIODS = 0.75
SYNC_TOLERANCE_PERIODS = 0.1
INITIAL_WINDOW_NS = 100_000_000
MIN_WAIT_NS = 10_000_000
DROPOUT_MISS_COUNT = 3
# A stamp is an outlier if it differs from the others by JUMP_NS plus JUMP_PERIODS periods.
JUMP_NS, JUMP_PERIODS = 1_000_000_000, 2
INITIAL_JUMP_NS = 5_000_000_000  # until a period is known
MIN_DROPS_TO_REPORT = 3


class _PeriodEstimator:
    """Estimates `period_ns` as the median of the last few intervals; 0 until there is an interval."""

    def __init__(self) -> None:
        self.last_ns: int | None = None
        self.period_ns = 0
        self._previous_state = 0, 0  # `last_ns` and `period_ns` before the latest tick
        self._intervals: deque[int] = deque(maxlen=5)

    def record_tick(self, time_ns: int) -> None:
        self._previous_state = self.last_ns or 0, self.period_ns
        if self.last_ns is not None:
            self._intervals.append(time_ns - self.last_ns)
            self.period_ns = sorted(self._intervals)[(len(self._intervals) - 1) // 2]
        self.last_ns = time_ns

    def is_in_phase_with(self, other: "_PeriodEstimator") -> bool:
        """Return whether `other` has the last time and the period that this stream had one frame ago.

        If so, the next frame of `other` is due with this stream's latest frame, however early that was.
        """
        last_ns, period_ns = self._previous_state
        return (
            max(abs((other.last_ns or 0) - last_ns), abs(other.period_ns - period_ns))
            < SYNC_TOLERANCE_PERIODS * period_ns
        )


@dataclass(frozen=True)
class _QueuedFrame[Item]:
    stamp_ns: int
    arrival_ns: int
    item: Item


@dataclass
class _StreamState[Item]:
    queue: deque[_QueuedFrame[Item]] = field(default_factory=deque)
    late_frame: _QueuedFrame[Item] | None = None  # its frame set was already released; it joins the next
    stamp_timing: _PeriodEstimator = field(default_factory=_PeriodEstimator)
    arrival_timing: _PeriodEstimator = field(default_factory=_PeriodEstimator)
    miss_count: int = 0
    outlier_frame: _QueuedFrame[Item] | None = None  # the latest frame, if its stamp was an outlier
    last_received_ns: int | None = None
    consecutive_drops: int = 0
    clock_offset_ns: int | None = None  # offset from the other cameras, if that caused the latest drop


@dataclass(frozen=True, eq=False)
class AssembledSet[Key: Hashable, Item]:
    """At most one item per stream key. `stamp_ns` is the newest of their stamps."""

    stamp_ns: int
    frames: dict[Key, Item]
    after_jump: bool  # the first set after a clock jump


class FrameSetAssembler[Key: Hashable, Item]:
    """Starts each frame set at the oldest queued frame, and adds one frame per camera from a stamp window.

    A set is released once every camera that is due in that window has delivered, or after one measured period
    of `now_ns`, the caller's clock. So sets have the fastest camera's rate, and slower cameras are in only
    some of them.
    """

    def __init__(self, cameras: Iterable[Key], max_wait_s: float) -> None:
        self.drop_counts: Counter[Key] = Counter()
        self._cameras = list(cameras)
        self._max_wait_ns = round(max_wait_s * 1e9)
        self.reset()

    def reset(self) -> None:
        self._streams: dict[Key, _StreamState[Item]] = {name: _StreamState() for name in self._cameras}
        self._last_anchor: _QueuedFrame[Item] | None = None
        self._last_stamp_ns = 0
        self._newest: tuple[int, int] | None = None  # the highest accepted stamp, and its arrival time
        self._period_before_jump_ns = 0
        self._after_jump = False

    def add_frame(self, camera: Key, stamp_ns: int, item: Item, now_ns: int) -> list[AssembledSet[Key, Item]]:
        """Add a frame, and return the completed frame sets. An unknown `camera` becomes a new stream."""
        stream, frame = self._streams.setdefault(camera, _StreamState()), _QueuedFrame(stamp_ns, now_ns, item)
        stream.last_received_ns, stream.clock_offset_ns = now_ns, None
        if stamp_ns > 0 and self._is_outlier(stream, stamp_ns, now_ns):
            return self._add_outlier(camera, frame)
        if stamp_ns <= (stream.stamp_timing.last_ns or 0):
            return self._drop_frame(camera, now_ns)
        return self._accept_frame(camera, frame)

    def poll(self, now_ns: int) -> list[AssembledSet[Key, Item]]:
        """Return the frame sets that are complete or have timed out at `now_ns`."""
        return self._release_sets(now_ns)

    def flush(self) -> list[AssembledSet[Key, Item]]:
        """Return all queued frames as frame sets, for the end of a recording."""
        return self._release_sets(None)

    def get_stamp_faults(self) -> dict[Key, str]:
        """Return the cause for each camera with consecutive dropped frames, without a camera prefix."""
        return {
            name: "its stamps are zero or do not advance. Set header.stamp in its driver."
            if stream.clock_offset_ns is None
            else f"its stamps are {abs(stream.clock_offset_ns) / 1e9:.1f} s "
            f"{'ahead of' if stream.clock_offset_ns > 0 else 'behind'} the other cameras', so it is "
            "excluded. Stamp them all from one clock, and synchronise the computers with chrony or PTP."
            for name, stream in self._streams.items()
            if stream.consecutive_drops >= MIN_DROPS_TO_REPORT
        }

    def _add_outlier(self, camera: Key, frame: _QueuedFrame[Item]) -> list[AssembledSet[Key, Item]]:
        """Handle a frame with an outlier stamp, and return the completed frame sets.

        A single outlier is dropped. A second one that is consistent with the first indicates a clock jump.
        """
        stream, now_ns = self._streams[camera], frame.arrival_ns
        previous, stream.outlier_frame = stream.outlier_frame, frame
        assert self._newest is not None
        newest_ns, recent_streams = self._newest[0], self._get_recent_streams(now_ns)
        active_streams = [
            state
            for state in self._streams.values()
            if state.miss_count < DROPOUT_MISS_COUNT or state.outlier_frame
        ]
        if all(
            state.outlier_frame and 0 < state.outlier_frame.stamp_ns - newest_ns < INITIAL_JUMP_NS
            for state in active_streams
        ):
            self.drop_counts[camera] += 1
            return self._accept_outliers(self._get_outliers_near(frame))  # all cameras paused together
        if previous is None or not 0 < frame.stamp_ns - previous.stamp_ns < INITIAL_JUMP_NS:
            return self._drop_frame(camera, now_ns)
        # If at least half of the streams are consistent, the outliers' clocks are wrong, and must not reset
        # the others repeatedly.
        if 2 * sum(state.outlier_frame is not None for state in recent_streams) <= len(recent_streams):
            stream.clock_offset_ns = frame.stamp_ns - newest_ns
            return self._drop_frame(camera, now_ns)
        stream.outlier_frame = previous
        outliers, frame_sets, period_ns = (
            self._get_outliers_near(frame),
            self.flush(),
            self._get_min_period_ns(),
        )
        self.reset()
        self._after_jump, self._period_before_jump_ns = True, period_ns
        return frame_sets + self._accept_outliers(outliers) + self._accept_frame(camera, frame)

    def _get_outliers_near(self, frame: _QueuedFrame[Item]) -> list[tuple[Key, _QueuedFrame[Item]]]:
        tolerance_ns = JUMP_NS + JUMP_PERIODS * self._get_min_period_ns()
        return [
            (name, state.outlier_frame)
            for name, state in self._streams.items()
            if state.outlier_frame and abs(state.outlier_frame.stamp_ns - frame.stamp_ns) < tolerance_ns
        ]

    def _accept_outliers(
        self, outliers: list[tuple[Key, _QueuedFrame[Item]]]
    ) -> list[AssembledSet[Key, Item]]:
        """Accept outlier frames that proved valid, and remove them from `drop_counts`."""
        self.drop_counts.subtract(name for name, _ in outliers)
        for name, frame in outliers:
            self._enqueue_frame(name, frame)
        return self.poll(max(frame.arrival_ns for _, frame in outliers)) if outliers else []

    def _accept_frame(self, camera: Key, frame: _QueuedFrame[Item]) -> list[AssembledSet[Key, Item]]:
        self._enqueue_frame(camera, frame)
        return self.poll(frame.arrival_ns)

    def _enqueue_frame(self, camera: Key, frame: _QueuedFrame[Item]) -> None:
        stream, stamp_ns, now_ns = (
            self._streams.setdefault(camera, _StreamState()),
            frame.stamp_ns,
            frame.arrival_ns,
        )
        stream.outlier_frame, stream.last_received_ns, stream.consecutive_drops = None, now_ns, 0
        self._newest = max(self._newest or (0, 0), (stamp_ns, now_ns))
        stream.stamp_timing.record_tick(stamp_ns)
        stream.arrival_timing.record_tick(now_ns)
        if self._last_anchor and stamp_ns <= self._last_stamp_ns:
            self.drop_counts[camera] += stream.late_frame is not None
            stream.late_frame = frame
            if stamp_ns >= self._last_anchor.stamp_ns and not self._is_overdue(self._last_anchor, now_ns):
                stream.miss_count = 0
        else:
            stream.queue.append(frame)

    def _drop_frame(self, camera: Key, now_ns: int) -> list[AssembledSet[Key, Item]]:
        self._streams[camera].consecutive_drops += 1
        self.drop_counts[camera] += 1
        return self.poll(now_ns)

    def _is_outlier(self, stream: _StreamState[Item], stamp_ns: int, now_ns: int) -> bool:
        if stamp_ns < (stream.stamp_timing.last_ns or 0) - JUMP_NS:
            return True
        if self._newest is None:
            return False
        period_ns = self._get_min_period_ns() or self._period_before_jump_ns
        limit_ns = JUMP_NS + JUMP_PERIODS * period_ns if period_ns else INITIAL_JUMP_NS
        return not -limit_ns < stamp_ns - self._newest[0] < limit_ns + max(now_ns - self._newest[1], 0)

    def _get_recent_streams(self, now_ns: int) -> list[_StreamState[Item]]:
        return [
            stream
            for stream in self._streams.values()
            if stream.last_received_ns is not None
            and 0 <= now_ns - stream.last_received_ns < self._max_wait_ns
        ]

    def _is_overdue(self, anchor: _QueuedFrame[Item], now_ns: int) -> bool:
        periods = [
            stream.arrival_timing.period_ns
            for stream in self._streams.values()
            if stream.arrival_timing.period_ns > 0
        ]
        # Arrival intervals within a burst do not predict the next interval.
        timeout_ns = max(min(periods, default=self._max_wait_ns), self._get_min_period_ns(), MIN_WAIT_NS)
        return now_ns - anchor.arrival_ns > min(timeout_ns, self._max_wait_ns)

    def _get_min_period_ns(self) -> int:
        return min(
            (
                stream.stamp_timing.period_ns
                for stream in self._streams.values()
                if stream.stamp_timing.period_ns
            ),
            default=0,
        )

    def _release_sets(self, now_ns: int | None) -> list[AssembledSet[Key, Item]]:
        frame_sets = []
        streams = self._streams.values()
        while queued_streams := [stream for stream in streams if stream.queue]:
            oldest_stream = min(queued_streams, key=lambda stream: stream.queue[0].stamp_ns)
            anchor = oldest_stream.queue[0]
            end_ns = anchor.stamp_ns + (
                math.ceil(WINDOW_PERIODS * self._get_min_period_ns()) or INITIAL_WINDOW_NS
            )
            due_streams = [
                stream
                for stream in streams
                if not stream.queue
                and (
                    (stream.stamp_timing.last_ns or 0) + stream.stamp_timing.period_ns < end_ns
                    or oldest_stream.stamp_timing.is_in_phase_with(stream.stamp_timing)
                )
            ]
            if (
                now_ns is not None
                and any(stream.miss_count < DROPOUT_MISS_COUNT for stream in due_streams)
                and all(len(stream.queue) < QUEUE_LENGTH for stream in streams)
                and not self._is_overdue(anchor, now_ns)
            ):
                break
            for stream in due_streams:
                stream.miss_count += 1
            frame_sets.append(self._pop_frame_set(anchor, end_ns))
        return frame_sets

    def _pop_frame_set(self, anchor: _QueuedFrame[Item], end_ns: int) -> AssembledSet[Key, Item]:
        frames = {}
        for name, stream in self._streams.items():
            if stream.queue and stream.queue[0].stamp_ns < end_ns:
                frames[name], stream.miss_count = stream.queue.popleft(), 0
                self.drop_counts[name] += stream.late_frame is not None
            elif stream.late_frame:
                frames[name] = stream.late_frame
            stream.late_frame = None
        self._last_anchor, self._last_stamp_ns = anchor, max(frame.stamp_ns for frame in frames.values())
        after_jump, self._after_jump = self._after_jump, False
        return AssembledSet(
            self._last_stamp_ns, {name: frame.item for name, frame in frames.items()}, after_jump
        )
