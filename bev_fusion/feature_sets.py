"""Reassembles per-camera `features` messages into frame sets."""

from dataclasses import dataclass, field, replace

from delta_perception.features import CameraFeatures
from delta_perception.sync.assembler import AssembledSet, FrameSetAssembler


@dataclass
class _PartialSet:
    stamp_ns: int
    opened_ns: int
    features: dict[str, CameraFeatures] = field(default_factory=dict)


class FeatureSetAssembler:
    """Groups features by sender, and then synchronizes the senders' sets by stamp.

    A sender's set is complete when it has `set_size` cameras. An incomplete set is emitted when the sender's
    next set begins, or after `max_wait_s`.
    """

    def __init__(self, max_wait_s: float = 1.0) -> None:
        self._max_wait_ns = round(max_wait_s * 1e9)
        self._sender_assembler: FrameSetAssembler[str, list[CameraFeatures]] = FrameSetAssembler(
            (), max_wait_s
        )
        self._partial_sets: dict[str, _PartialSet] = {}

    def reset(self) -> None:
        self._sender_assembler.reset()
        self._partial_sets.clear()

    @property
    def warnings(self) -> dict[str, str]:
        """The cause and the fix, for each sender whose features are repeatedly dropped for their stamps."""
        faults = self._sender_assembler.get_stamp_faults()
        return {source: f"The backbone of camera {source}: {fault}" for source, fault in faults.items()}

    def add_features(self, features: CameraFeatures, now_ns: int) -> list[list[CameraFeatures]]:
        """Add one camera's `features`, received at `now_ns`, and return the frame sets that are ready."""
        source, sets = features.source, []
        if source in self._partial_sets and self._partial_sets[source].stamp_ns != features.set_stamp_ns:
            sets += self._close_set(source, now_ns)
        partial = self._partial_sets.setdefault(source, _PartialSet(features.set_stamp_ns, now_ns))
        partial.features[features.camera.name] = features
        if len(partial.features) >= features.set_size:
            sets += self._close_set(source, now_ns)
        return _flatten_sets(sets)

    def poll_sets(self, now_ns: int) -> list[list[CameraFeatures]]:
        """Return the frame sets whose timeout has expired at `now_ns`."""
        expired_sources = [
            source
            for source, partial in self._partial_sets.items()
            if now_ns - partial.opened_ns > self._max_wait_ns
        ]
        sets = [frame_set for source in expired_sources for frame_set in self._close_set(source, now_ns)]
        return _flatten_sets(sets + self._sender_assembler.poll(now_ns))

    def _close_set(self, source: str, now_ns: int) -> list[AssembledSet[str, list[CameraFeatures]]]:
        partial = self._partial_sets.pop(source)
        return self._sender_assembler.add_frame(
            source, partial.stamp_ns, list(partial.features.values()), now_ns
        )


def _flatten_sets(sets: list[AssembledSet[str, list[CameraFeatures]]]) -> list[list[CameraFeatures]]:
    return [
        [
            replace(features, after_jump=True) if frame_set.after_jump else features
            for group in frame_set.frames.values()
            for features in group
        ]
        for frame_set in sets
    ]
