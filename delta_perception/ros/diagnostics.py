"""The statuses that a node's components report on /diagnostics (REP 107). Needs no ROS."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from statistics import median

from delta_perception.interfaces import Fields


class DiagnosticLevel(IntEnum):
    OK = 0
    WARN = 1
    ERROR = 2


class DurationTracker:
    """Tracks the median of the recent durations of a recurring step."""

    def __init__(self) -> None:
        self.count = 0
        self._durations_s: deque[float] = deque(maxlen=30)

    def add_duration(self, duration_s: float) -> None:
        self._durations_s.append(duration_s)
        self.count += 1

    @property
    def median_ms(self) -> float:
        return 1e3 * median(self._durations_s.copy() or [0.0])


@dataclass(frozen=True)
class ComponentStatus:
    """The diagnostic status of one node component or camera."""

    name: str
    level: DiagnosticLevel
    message: str
    values: Mapping[str, object] = field(default_factory=dict)

    def to_fields(self, node_name: str) -> Fields:
        """Return the fields of a diagnostic_msgs/DiagnosticStatus."""
        values = [
            {"key": key, "value": f"{value:.2f}" if isinstance(value, float) else str(value)}
            for key, value in self.values.items()
        ]
        return {
            "name": f"{node_name}: {self.name}",
            "hardware_id": self.name,
            "level": bytes([self.level]),
            "message": self.message,
            "values": values,
        }


def merge_statuses(statuses: Iterable[ComponentStatus]) -> list[ComponentStatus]:
    """Merge statuses of the same name: the highest level wins, and the earlier status on a tie."""
    merged: dict[str, ComponentStatus] = {}
    for status in statuses:
        earlier = merged.setdefault(status.name, status)
        if status.level > earlier.level:
            merged[status.name] = replace(status, values=earlier.values)
    return list(merged.values())
