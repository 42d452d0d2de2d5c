"""Reads labels from a CSV file written by a program or exported from a spreadsheet."""

import csv
import re
import sqlite3
from collections.abc import Iterator
from decimal import Decimal
from itertools import groupby, islice
from pathlib import Path
from typing import TextIO

from delta_perception.errors import InputError
from delta_tools.evaluation.duplicate_labels import DUPLICATE_DISTANCE_M, count_duplicates
from delta_tools.metrics.objects import GroundPoint
from delta_tools.output_directory import unescape_cell

ANY_CLASS = "object"
FRAME_COLUMN = "frame"
SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 50
MAX_CLASSES = 1000
MAX_COORDINATE_M = 1e8
MAX_STAMP_RESOLUTION_NS = 1_000_000
NS_PER_UNIT = {"stamp_ns": 1, "stamp_s": 10**9}
# The accepted names of each column. Of the three time columns, the first that is present is used.
COLUMN_ALIASES = {
    "stamp_ns": ("stamp_ns", "timestamp_ns", "time_ns"),
    "stamp_s": ("stamp_s", "timestamp_s", "time_s"),
    FRAME_COLUMN: ("frame", "frame_number", "frame_index"),
    "class": ("class", "class_name", "label", "category", "type", "class_id"),
    "id": ("id", "track_id", "object_id", "person_id", "instance_id"),
    "x": ("x", "x_m"),
    "y": ("y", "y_m"),
}
MISSING_ID_VALUES = ("", "-1")
MAX_DUPLICATE_FRACTION = 0.25
COMMENT_PREFIX = "# "  # includes the space, since an id or a spreadsheet error may start with #
EXAMPLE_HEADER = "stamp_ns,class,x,y"
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

_LabelRow = tuple[int, str | None, float | None, float | None, str | None]  # time, class, x, y, id


class _LabelRowError(Exception):
    pass


class LabelTable:
    """A validated label file. Its rows, in any order, are sorted in a temporary file to bound memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.classes: set[str] = set()
        self._decimal_marks: dict[str, int] = {}  # by mark, the first line with an unambiguous use
        self._ambiguous_numbers: dict[str, tuple[int, str]] = {}  # by mark, the first line and text
        self.warnings: list[str] = []
        self._has_fractions = False  # whether any stamp is written with decimals
        self._database = sqlite3.connect("")
        try:
            self._load_file()
        except BaseException:
            self.close()
            raise

    def read_labels(self) -> Iterator[tuple[int, list[GroundPoint]]]:
        """Yield (time, labels) in ascending order of time.

        The time is a frame number if `time_column` is FRAME_COLUMN, and otherwise a stamp in nanoseconds.
        """
        rows = self._database.execute("SELECT time, class, x, y FROM labels ORDER BY time, rowid")
        for time, group in groupby(rows, key=lambda row: row[0]):
            yield (
                time,
                [GroundPoint(class_name, x, y) for _, class_name, x, y in group if class_name is not None],
            )

    def close(self) -> None:
        self._database.close()

    def _load_file(self) -> None:
        self._database.execute("CREATE TABLE labels (time INTEGER, class TEXT, x REAL, y REAL, id TEXT)")
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                self._database.executemany(
                    "INSERT INTO labels VALUES (?, ?, ?, ?, ?)", self._parse_rows(file)
                )
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as CSV UTF-8.") from error
        except OSError as error:
            raise InputError(
                f"The labels {self.path} cannot be read ({error.strerror}). Check the path."
            ) from error
        self._check_decimal_marks()
        [(self.timestamp_count,)] = self._database.execute("SELECT count(DISTINCT time) FROM labels")
        if not self.timestamp_count:
            raise InputError(f"{self.path} has no rows below its header. Give a row for each object.")
        if self.time_column == "stamp_s" and not self._has_fractions:
            self._check_integer_stamps()

    def _check_integer_stamps(self) -> None:
        """Detect rounded stamps: a spreadsheet saves 1700000000.1 as 1700000000, which merges frames."""
        [(label_count, id_count, max_per_class)] = self._database.execute(
            "SELECT total(n), total(ids), max(n) FROM (SELECT count(*) n, count(id) ids FROM labels "
            "WHERE class NOT NULL GROUP BY time, class)"
        )
        duplicate_id = self._database.execute(
            "SELECT id, time FROM labels WHERE id NOT NULL AND class NOT NULL GROUP BY time, class, id "
            "HAVING count(*) > 1"
        ).fetchone()
        prefix = f"{self.path}: every stamp_s is an integer"
        hint = (
            "Import the original file with that column as text, or use frame numbers. If the labels really "
            "are a second apart, write the stamps with .0 at the end."
        )
        if duplicate_id:
            evidence = f"the id {duplicate_id[0]} occurs twice at {duplicate_id[1] // NS_PER_UNIT['stamp_s']}"
        elif (
            duplicate_count := sum(count_duplicates(labels) for _, labels in self.read_labels())
        ) > MAX_DUPLICATE_FRACTION * label_count:
            evidence = (
                f"{duplicate_count} of the {label_count:.0f} labels are within {DUPLICATE_DISTANCE_M} m of "
                "another with the same stamp"
            )
        else:
            if id_count < label_count and max_per_class > 1:
                self.warnings.append(
                    f"{prefix}. If a spreadsheet has rounded them, the scores are wrong. {hint}"
                )
            return
        raise InputError(f"{prefix}, and {evidence}: a spreadsheet seems to have rounded the stamps. {hint}")

    def _parse_rows(self, file: TextIO) -> Iterator[_LabelRow]:
        header_line, header = self._find_header(file)
        columns = self._resolve_columns(header)
        reader = csv.reader(file, delimiter=self._separator, skipinitialspace=True, strict=True)
        self._line_number = header_line + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not cells[0].startswith(COMMENT_PREFIX) and not _is_header(cells, header):
                    if any(cells[len(header) :]):
                        raise _LabelRowError(
                            f"it has {len(cells)} values, and the header {len(header)}. Write decimals with "
                            "a point, and put text that holds the separator in quotes."
                        )
                    cells += [""] * len(header)
                    yield self._parse_label({name: cells[index] for name, index in columns.items()})
                self._line_number = header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {self._line_number}: {error}. Check its quotes.") from None
        except _LabelRowError as error:
            raise InputError(f"{self.path}, line {self._line_number}: {error}") from None

    def _find_header(self, file: TextIO) -> tuple[int, list[str]]:
        """Return the number and column names of the first line that names x and y, and set `_separator`."""
        lines = iter(lambda: file.readline(csv.field_size_limit()), "")
        for line_number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER), 1):
            for self._separator in SEPARATORS:
                names = _normalize_column_names(
                    next(csv.reader([line], delimiter=self._separator, skipinitialspace=True), [])
                )
                if all(set(COLUMN_ALIASES[axis]) & set(names) for axis in "xy"):
                    return line_number, names
        raise InputError(
            f"{self.path} has no line that names the columns x and y (in metres). Start it with a header "
            f"such as {EXAMPLE_HEADER}, and save it as CSV UTF-8."
        )

    def _resolve_columns(self, header: list[str]) -> dict[str, int]:
        columns = {}
        for name, aliases in COLUMN_ALIASES.items():
            if column_name := next((alias for alias in aliases if alias in header), None):
                if header.count(column_name) > 1:
                    raise InputError(
                        f"{self.path} has two columns named {column_name}. Remove or rename one."
                    )
                columns[name] = header.index(column_name)
        self.time_column = next((name for name in (*NS_PER_UNIT, FRAME_COLUMN) if name in columns), "")
        if not self.time_column:
            raise InputError(
                f"{self.path} has no time column: its columns are {', '.join(header)}. Name one "
                "stamp_ns (nanoseconds), stamp_s (seconds) or frame."
            )
        if "class" not in columns:
            raise InputError(
                f"{self.path} has no column named class: its columns are {', '.join(header)}. Add it, with "
                f"names such as person, or with {ANY_CLASS} in every row to match detections of any class."
            )
        return columns

    def _parse_label(self, cells: dict[str, str]) -> _LabelRow:
        time = self._parse_time(cells[self.time_column])
        class_name = " ".join(unescape_cell(cells["class"]).split())
        if not (class_name or cells["x"] or cells["y"]):
            return time, None, None, None, None  # a labelled frame without objects
        x, y = (float(self._parse_number(axis, cells[axis])) for axis in "xy")
        if max(abs(x), abs(y)) > MAX_COORDINATE_M:
            raise _LabelRowError(
                f"the position ({x:g}, {y:g}) is out of range: x and y must be within {MAX_COORDINATE_M:g} m "
                "of 0. Give it in metres."
            )
        if not class_name:
            raise _LabelRowError("the class is empty. Fill it in on every row.")
        self.classes.add(class_name)
        if len(self.classes) > MAX_CLASSES:
            raise _LabelRowError(
                f"there are over {MAX_CLASSES} classes. Check that the class column holds no ids."
            )
        return time, class_name, x, y, None if cells.get("id", "") in MISSING_ID_VALUES else cells["id"]

    def _parse_time(self, text: str) -> int:
        text = text.removeprefix("'")  # the prefix that makes a spreadsheet keep every digit
        if self.time_column == FRAME_COLUMN and (
            AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) or self._parse_number(FRAME_COLUMN, text) % 1
        ):
            raise _LabelRowError(f"frame is {text!r}. Write an integer, with no thousands separator.")
        unit = NS_PER_UNIT.get(self.time_column, 1)
        number = self._parse_number(self.time_column, text)
        if not 0 <= number * unit < 2**63:
            raise _LabelRowError(f"{self.time_column} is {text}, which is out of range. Check its unit.")
        last_digit_ns = 10 ** int(number.as_tuple().exponent) * unit
        self._has_fractions |= last_digit_ns < unit
        if (
            self.time_column != FRAME_COLUMN
            and "e" in text.lower()
            and last_digit_ns > MAX_STAMP_RESOLUTION_NS
        ):
            raise _LabelRowError(
                f"{self.time_column} is {text}: a spreadsheet has rounded it, and the time is lost. "
                "Import the original file with that column as text, or use a column of frame numbers."
            )
        return round(number * unit)

    def _parse_number(self, column: str, raw_text: str) -> Decimal:
        text = raw_text.replace("\N{MINUS SIGN}", "-")
        if not NUMBER_PATTERN.fullmatch(text):
            raise _LabelRowError(
                f"{column} is {repr(raw_text) if raw_text else 'empty'}. Write a plain number, with no unit "
                "or thousands separator, and remove rows that are not labels."
            )
        if mark := next((mark for mark in ".," if mark in text), None):
            if AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
                self._ambiguous_numbers.setdefault(mark, (self._line_number, raw_text))
            else:
                self._decimal_marks.setdefault(mark, self._line_number)
        return Decimal(text.replace(",", "."))

    def _check_decimal_marks(self) -> None:
        """Reject an ambiguous number, such as 1,234, unless it uses the file's decimal mark.

        The file's decimal mark is inferred from its unambiguous numbers, or else from its column separator.
        """
        marks = set(self._decimal_marks) or {"," if self._separator == ";" else "."}
        for mark, (line, raw_text) in self._ambiguous_numbers.items():
            if marks != {mark}:
                raise InputError(
                    f"{self.path}, line {line}: {raw_text} may be a decimal or have a thousands separator. "
                    "Write every number with the same decimal mark, and no thousands separators."
                )


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Return whether `cells` repeats `header`, as in concatenated files."""
    return not any(cell[:1].isdigit() for cell in cells[:2]) and _normalize_column_names(cells) == header


def _normalize_column_names(cells: list[str]) -> list[str]:
    """Convert each cell to snake case: `X (m)` becomes `x_m`."""
    return ["_".join(re.findall(r"[^\W_]+", cell.casefold())) for cell in cells]
