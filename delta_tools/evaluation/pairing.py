"""Pairs timestamped items with frame sets, in one pass over both sequences."""

from collections.abc import Iterator


class TimestampMatcher[Item]:
    """Pairs an item and a frame set if each is the other's nearest, and they are within `max_gap`."""

    def __init__(self, items: Iterator[tuple[int, Item]], max_gap: int) -> None:
        self._items, self._max_gap = items, max_gap
        self._pending = next(items, None)
        self.first_time = self._pending[0] if self._pending else None
        self.consumed_count = 0
        self.unmatched_count = 0
        """The number of consumed items that were not within `max_gap` of any frame set."""

    @property
    def is_exhausted(self) -> bool:
        return self._pending is None

    def pop_nearest(self, time: int, next_time: int | None) -> Item | None:
        """Consume the candidates of the frame set at `time`, and return the nearest one, or None."""
        nearest = min(
            self.pop_candidates(time, next_time), key=lambda candidate: abs(candidate[0] - time), default=None
        )
        return None if nearest is None else nearest[1]

    def pop_candidates(self, time: int, next_time: int | None) -> Iterator[tuple[int, Item]]:
        """Consume and yield the items within `max_gap` of `time` that are not nearer to `next_time`."""
        end = time + self._max_gap
        if next_time is not None and next_time > time:
            end = min(end, (time + next_time) // 2)
        while self._pending and self._pending[0] <= end:
            self.consumed_count += 1
            if abs(self._pending[0] - time) > self._max_gap:
                self.unmatched_count += 1
            else:
                yield self._pending
            self._pending = next(self._items, None)
