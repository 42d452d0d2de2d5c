"""Reads YAML as a syntax tree, so that every error can name its line."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import yaml

from delta_perception.errors import InputError
from delta_perception.settings import format_suggestion

MAX_FILE_BYTES = 1_000_000
ROTATION_TOLERANCE = 0.02  # accepts a matrix rounded to two decimals
# OpenCV begins its files with a directive that is not YAML.
OPENCV_DIRECTIVE = re.compile(rb"^(\xef\xbb\xbf)?%YAML:1\.\d", re.MULTILINE)

YamlEntries = dict[str, yaml.Node]


class YamlLineError(Exception):
    """An error at a YAML node. The message starts with the node's line number."""

    def __init__(self, node: yaml.Node, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {cause}")


def read_file(path: Path, file_type: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"The {file_type} {path} cannot be read ({cause}). Check its path.") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is over {max_bytes:,} bytes, so it is not a {file_type}. Check its path.")
    return content


def read_yaml[Result](path: Path, file_type: str, parse_root: Callable[[yaml.Node], Result]) -> Result:
    """Return `parse_root` of the file's root node. A YamlLineError becomes an InputError with `path`."""
    content = OPENCV_DIRECTIVE.sub(b"", read_file(path, file_type))
    if path.suffix.lower() == ".json":
        content = content.replace(b"\t", b" ")  # JSON allows tabs, and YAML does not
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        if root is None:
            raise InputError(f"The {file_type} {path} is empty. Describe the cameras in it.")
        return parse_root(root)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_format_syntax_error(error)}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} is not YAML text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from error
    except YamlLineError as error:
        raise InputError(f"{path}, {error}") from None


def _format_syntax_error(error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "'\\t'" in str(error.problem):
        return f"line {line}: YAML does not allow a tab here. Use spaces."
    lines = (error.problem_mark.buffer or "").split("\n")[:line] if error.problem_mark else []
    if no_break_lines := [
        line_number for line_number, text in enumerate(lines, 1) if "\xa0" in text.partition("#")[0]
    ]:
        return (
            f"line {no_break_lines[0]}: there is a no-break space, as in text copied from a web page. "
            "Retype the spaces."
        )
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"line {line}: {error.problem}{context}. Check the indentation, colons and brackets."


def parse_mapping(
    node: yaml.Node, known_keys: list[str], description: str, ignore_unknown: bool = False
) -> YamlEntries:
    """Return a mapping's non-null values by key. Keys are matched case-insensitively."""
    if not isinstance(node, yaml.MappingNode):
        raise YamlLineError(
            node, f"{description} must be lines of `key: value`, with a space after each colon."
        )
    canonical_keys = {key.lower(): key for key in known_keys}
    explicit_count = sum(key.value != "<<" for key, _ in node.value)
    yaml.SafeLoader("").flatten_mapping(node)  # inserts the keys merged by `<<:` before the explicit ones
    entries: YamlEntries = {}
    explicit_keys = set()
    for index, (key, value) in enumerate(node.value):
        raw_key = key.value if isinstance(key, yaml.ScalarNode) else "?"
        if (name := canonical_keys.get(raw_key.lower())) is None:
            if ignore_unknown:
                continue
            raise YamlLineError(
                key, f"{raw_key!r} is not a key of {description}. {format_suggestion(raw_key, known_keys)}"
            )
        if name in explicit_keys:
            raise YamlLineError(
                key, f"{name} is given twice. Remove one, or start the next camera with `- `."
            )
        if index >= len(node.value) - explicit_count:
            explicit_keys.add(name)
        entries[name] = value
    return {name: value for name, value in entries.items() if not value.tag.endswith(":null")}


def parse_string(entries: YamlEntries, key: str) -> str:
    if key not in entries:
        return ""
    if not isinstance(entries[key], yaml.ScalarNode):
        raise YamlLineError(entries[key], f"{key} must be one word, not a list.")
    # JSON escapes some characters as surrogate pairs, which YAML does not combine.
    return str(entries[key].value).encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip()


def parse_number(node: yaml.Node, key: str) -> float:
    text = node.value if isinstance(node, yaml.ScalarNode) else "a list"
    try:
        if math.isfinite(number := float(text.replace("\N{MINUS SIGN}", "-"))):
            return number
    except ValueError:
        pass
    raise YamlLineError(
        node, f"{key} holds {text!r}. Write plain numbers such as -1.5, with commas between them."
    )


def parse_numbers(entries: YamlEntries, key: str, allowed_counts: tuple[int, ...]) -> list[float]:
    """Parse the flat or nested list at `key`, whose total length must be in `allowed_counts`."""
    node = entries[key]
    if not isinstance(node, yaml.SequenceNode):
        raise YamlLineError(node, f"{key} must be a list of numbers in square brackets.")
    rows = [row.value if isinstance(row, yaml.SequenceNode) else [row] for row in node.value]
    if (count := sum(map(len, rows))) not in allowed_counts or len(set(map(len, rows))) > 1:
        raise YamlLineError(
            node,
            f"{key} holds {count} values, and needs {' or '.join(map(str, allowed_counts))}, flat or in "
            "equal rows. Put commas between numbers, and write decimals with a point.",
        )
    return [parse_number(item, key) for row in rows for item in row]


def parse_rigid_pose(entries: YamlEntries, key: str, camera_name: str) -> np.ndarray:
    """Parse three or four rows at `key` as a 4 x 4 pose, with the rotation orthonormalised."""
    pose, rows = np.eye(4), np.reshape(parse_numbers(entries, key, (16, 12)), (-1, 4))
    pose[: len(rows)] = rows
    left, singular_values, right = np.linalg.svd(pose[:3, :3])
    is_rotation = abs(singular_values - 1).max() < ROTATION_TOLERANCE and np.linalg.det(left @ right) > 0
    if not is_rotation or not np.allclose(pose[3], (0, 0, 0, 1)):
        raise YamlLineError(
            entries[key],
            f"{key} of camera {camera_name} is not a rotation and a translation. Write it row by row, with "
            "the position in the last column, and check its signs.",
        )
    pose[:3, :3] = left @ right
    return pose
