"""Streams the messages of a rosbag2 or ROS 1 recording."""

import errno
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from rosbags.rosbag2 import ReaderError
from rosbags.serde import SerdeError

from delta_perception.errors import InputError
from delta_perception.interfaces import load_typestore
from delta_tools.bags.records import StorageFile, normalize_type_name
from delta_tools.bags.storage import decompress_message, load_manifest
from delta_tools.bags.storage_file import open_storage_file

REPAIR_TOOLS = {".mcap": "`mcap recover`", ".db3": "sqlite3's `.recover`", ".bag": "`rosbag reindex`"}


@dataclass(frozen=True)
class Topic:
    """A topic's name, message type and message count."""

    name: str
    type: str
    count: int


@dataclass(frozen=True)
class BagMessage:
    """A serialized message from a bag."""

    topic: str
    type: str
    time_ns: int
    """The time of recording, which is later than the header stamp."""
    data: bytes
    """The CDR serialization, as published."""

    def parse_message(self) -> Any:
        """Deserialize to an object with the ROS type's fields. The type must be in `load_typestore()`."""
        try:
            return load_typestore().deserialize_cdr(self.data, self.type)
        except SerdeError as error:
            raise InputError(
                f"A message on {self.topic} is not a valid {self.type}: the bag is corrupt."
            ) from error


class _CorruptFileError(InputError):
    pass


class Bag:
    """A bag directory or storage file: MCAP, sqlite3 or ROS 1, possibly split, compressed or truncated.

    The storage files are authoritative for topics and types, since metadata.yaml can disagree with them.
    Only the messages that a caller requests are parsed, so other topics may be of any type.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.topics: dict[str, Topic] = {}
        manifest = load_manifest(path)
        self.warnings = list(manifest.warnings)
        """Warnings for the user, such as for messages that are declared but missing."""
        self._temporary_directory = TemporaryDirectory(prefix="delta_perception_bag_")
        self._storage_files: dict[Path, StorageFile] = {}
        try:
            self._add_files(manifest.files)
        except BaseException:
            self.close()
            raise
        stored_counts = Counter({name: topic.count for name, topic in self.topics.items()})
        self._report_missing_messages(manifest.declared_counts or stored_counts, stored_counts)

    def find_topics(self, *types: str) -> list[str]:
        """Return the names of the non-empty topics of these `types`, in alphabetical order."""
        return sorted(topic.name for topic in self.topics.values() if topic.type in types and topic.count)

    def read_first_message(self, topic: str) -> Any:
        """Return the parsed first message of `topic`."""
        for message in self.read_messages([topic]):
            return message.parse_message()
        raise InputError(f"No message on {topic} can be read: {self.path} is corrupt. Copy it again.")

    def read_messages(self, topics: Collection[str] | None = None) -> Generator[BagMessage, None, None]:
        """Yield the messages of `topics` (None: all) in recorded order. Iterations may be interleaved."""
        expected_counts = Counter(
            {
                topic.name: topic.count
                for topic in self.topics.values()
                if topics is None or topic.name in topics
            }
        )
        read_counts: Counter[str] = Counter()
        for file, storage in self._storage_files.items():
            stored_topics = {topic for topic in expected_counts if storage.message_counts[topic]}
            if not stored_topics:
                continue
            # A file without an index need not be read beyond the last requested message.
            limit = (
                sum(storage.message_counts[topic] for topic in stored_topics)
                if storage.is_truncated
                else None
            )
            with _translate_read_errors(file):
                for time_ns, topic, data in islice(storage.read_records(stored_topics), limit):
                    read_counts[topic] += 1
                    yield BagMessage(topic, self.topics[topic].type, time_ns, decompress_message(data))
            self._release_unless_first(storage)
        self._report_missing_messages(expected_counts, read_counts)

    def close(self) -> None:
        for storage in self._storage_files.values():
            storage.release_handles()
        self._temporary_directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add_files(self, files: list[Path]) -> None:
        """Open `files`. An unreadable file is skipped with a warning, unless all of them are unreadable."""
        errors = []
        for index, file in enumerate(files):
            try:
                with _translate_read_errors(file):
                    storage = open_storage_file(file, Path(self._temporary_directory.name, str(index)))
                    if storage.is_truncated and not storage.message_counts:
                        raise ValueError("it contains no complete message")
            except _CorruptFileError as error:
                errors.append(error)
                continue
            self._storage_files[file] = storage
            self._release_unless_first(storage)
            for name, type_name in storage.topic_types.items():
                count = storage.message_counts[name] + (self.topics[name].count if name in self.topics else 0)
                self.topics[name] = Topic(name, normalize_type_name(type_name), count)
            if storage.is_truncated:
                self.warnings.append(
                    f"{file} is corrupt or truncated, as after a crash. The first "
                    f"{storage.message_counts.total()} messages were used."
                )
        if errors and not self._storage_files:
            raise errors[0]
        self.warnings += [f"{error} The bag was read without it." for error in errors]

    def _release_unless_first(self, storage: StorageFile) -> None:
        """Close the handles of `storage`, unless it is the bag's first file.

        The first file is read repeatedly, for each topic's first message.
        """
        if storage is not next(iter(self._storage_files.values())):
            storage.release_handles()

    def _report_missing_messages(self, expected_counts: Counter[str], actual_counts: Counter[str]) -> None:
        for name in expected_counts - actual_counts:
            warning = (
                f"{self.path} declares {expected_counts[name]} messages on {name}, but only "
                f"{actual_counts[name]} could be read. It may have been truncated while it was recorded or "
                "copied."
            )
            if warning not in self.warnings:
                self.warnings.append(warning)


@contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    """Convert errors raised while reading `file` to an InputError that names it."""
    try:
        yield
    except PermissionError as error:
        raise InputError(f"{file} is not readable by this user. Change its permissions.") from error
    except Exception as error:  # corrupt data raises errors from struct, sqlite, zstd, lz4 and others
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise InputError(f"No disk space to decompress {file}. Set TMPDIR to a larger disk.") from error
        repair_tool = next(tool for suffix, tool in REPAIR_TOOLS.items() if suffix in file.name)
        is_informative = type(error) is ValueError or isinstance(error, ReaderError)
        cause = f" ({str(error).rstrip('.')})" if is_informative else ""
        raise _CorruptFileError(
            f"{file} is corrupt or truncated{cause}. Copy it again, or repair it with {repair_tool}."
        ) from error
