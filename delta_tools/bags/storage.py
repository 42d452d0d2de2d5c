"""Finds a bag's storage files and its declared message counts."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from delta_perception.errors import InputError
from delta_tools.bags.records import zstd

METADATA_FILE = "metadata.yaml"
# `rosbag record --split` puts each file's date before its index.
STORAGE_SUFFIX_PATTERN = re.compile(
    r"(_\d+)?\.(mcap|db3)(\.zstd)?$|(_?\d{4}(-\d\d){5}_\d+|_\d+)?\.bag(\.active)?$"
)
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
BAG_PATH_HINT = "Give a rosbag2 directory, its .mcap or .db3 file, or a ROS 1 .bag file."


@dataclass(frozen=True)
class BagManifest:
    """A bag's storage files, in recorded order."""

    files: list[Path]
    declared_counts: Counter[str] | None = None
    """Messages per topic according to metadata.yaml; None without that file."""
    warnings: list[str] = field(default_factory=list)


def load_manifest(path: Path) -> BagManifest:
    """Return the manifest for `path`: a bag's directory, its metadata.yaml, or one storage file."""
    if not path.exists():
        raise InputError(f"There is no bag at {path}. {BAG_PATH_HINT}")
    if path.name == METADATA_FILE:
        return _read_metadata(path)
    if (path / METADATA_FILE).is_file():
        return _read_metadata(path / METADATA_FILE)
    return BagManifest(_list_recording_files(path))


def get_natural_sort_key(path: Path) -> list[int | str]:
    """Return a sort key that orders `part_2` before `part_10`."""
    return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", path.name)]


def decompress_message(data: bytes) -> bytes:
    """Return `data`, decompressed if it starts with ZSTD_MAGIC, which a CDR message never does."""
    return zstd.decompress(data) if data[:4] == ZSTD_MAGIC else data


def _list_storage_files(path: Path) -> list[Path]:
    candidates = path.glob("[!.]*") if path.is_dir() else [path]
    files = {file for file in candidates if STORAGE_SUFFIX_PATTERN.search(file.name) and file.is_file()}
    # A crash during compression leaves both the uncompressed and the compressed file.
    return sorted((file for file in files if file.with_suffix("") not in files), key=get_natural_sort_key)


def _get_recording_name(file: Path) -> str:
    return STORAGE_SUFFIX_PATTERN.sub("", file.name)


def _list_recording_files(path: Path) -> list[Path]:
    if not (files := _list_storage_files(path)):
        raise InputError(f"{path} is not a bag. {BAG_PATH_HINT}")
    if len(set(map(_get_recording_name, files))) > 1:
        raise InputError(
            f"{path} has no usable {METADATA_FILE}, and its files do not appear to belong to one recording "
            f"({files[0].name} … {files[-1].name}). Give one of the files, or run `ros2 bag reindex {path}`."
        )
    return files


def _read_metadata(metadata_path: Path) -> BagManifest:
    counts: Counter[str] = Counter()
    try:
        description = yaml.safe_load(metadata_path.read_bytes())["rosbag2_bagfile_information"]
        # Old releases prefix each file name with the directory's name at the time of recording.
        files = [metadata_path.parent / Path(name).name for name in description["relative_file_paths"]]
        for topic in description["topics_with_message_count"]:
            counts[topic["topic_metadata"]["name"]] += topic["message_count"]
    except (yaml.YAMLError, KeyError, TypeError):
        warning = f"{metadata_path} is corrupt or truncated, so the storage files were read without it."
        return BagManifest(_list_recording_files(metadata_path.parent), None, [warning])
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(
            f"The bag {metadata_path.parent} lacks {', '.join(missing)}. Copy the full directory again, "
            f"or delete {METADATA_FILE} to read the remaining files."
        )
    listed_names = {file.name.removesuffix(".zstd") for file in files}
    unlisted = [
        file
        for file in _list_storage_files(metadata_path.parent)
        if file.name.removesuffix(".zstd") not in listed_names
        and any(
            _get_recording_name(file) == _get_recording_name(last) and file.suffix == last.suffix
            for last in files[-1:]
        )
        and get_natural_sort_key(file) > get_natural_sort_key(files[-1])
    ]
    warnings = [
        f"{metadata_path} does not list {file.name}, as after a crash. It was read too." for file in unlisted
    ]
    return BagManifest(files + unlisted, counts, warnings)
