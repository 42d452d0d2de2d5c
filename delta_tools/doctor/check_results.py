"""The input statistics and the results of the checks."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from delta_perception.ros.diagnostics import DiagnosticLevel

LEVEL_LABELS = {DiagnosticLevel.OK: "ok", DiagnosticLevel.WARN: "warning", DiagnosticLevel.ERROR: "FAULT"}
INDENT, LINE_WIDTH = " " * 9, 110


class CheckResult(NamedTuple):
    level: DiagnosticLevel
    message: str  # the cause and the fix
    command: str = ""  # quoted for a shell


class MessageTiming(NamedTuple):
    stamp_ns: int
    arrival_ns: int


@dataclass
class TopicStatistics:
    """Message statistics from a few seconds of a live ROS graph or a bag."""

    is_live: bool
    timings: dict[str, list[MessageTiming]] = field(default_factory=lambda: defaultdict(list))  # by topic
    message_bytes: dict[str, int] = field(default_factory=dict)  # the size of one message, by topic
    check_results: list[CheckResult] = field(default_factory=list)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a name from a bag cannot inject terminal sequences or newlines."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_check_results(results: Iterable[CheckResult]) -> list[str]:
    """Return the labelled, wrapped report lines of `results`, without duplicates."""
    lines = []
    for level, text, command in dict.fromkeys(results):
        lines += textwrap.wrap(
            escape_unprintable(text),
            LINE_WIDTH,
            initial_indent=LEVEL_LABELS[level].ljust(len(INDENT)),
            subsequent_indent=INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines += [f"{INDENT}  {escape_unprintable(command)}"] if command else []
    return lines
