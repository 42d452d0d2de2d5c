"""Opens one storage file of a bag, in any supported format, complete or truncated."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rosbags.rosbag2 import Reader

from delta_tools.bags.records import StorageFile, StorageRecord, zstd
from delta_tools.bags.recovery.mcap_scan import McapScanner
from delta_tools.bags.recovery.sqlite_scan import SqliteScanner, find_sqlite_logs, recover_sqlite_logs
from delta_tools.bags.ros1 import Ros1Bag

COPY_BUFFER_BYTES = 1 << 16


def open_storage_file(file: Path, temporary_stem: Path) -> StorageFile:
    """Return a reader for `file`, which is never modified.

    A decompressed or recovered copy is written to `temporary_stem`, with a suffix.
    """
    if file.name.endswith((".bag", ".bag.active")):
        return Ros1Bag(file)
    readable_path = _prepare_readable_file(file, temporary_stem)
    try:
        return _IndexedStorageFile(readable_path)
    except OSError:
        raise
    except Exception:  # no index, or one with topic definitions that rosbags cannot parse
        return McapScanner(readable_path) if readable_path.suffix == ".mcap" else SqliteScanner(readable_path)


class _IndexedStorageFile(StorageFile):
    """Reads with rosbags. Readers are reused, since opening reads the full index or counts every row."""

    is_truncated = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle_readers: list[Reader] = []
        self.message_counts: Counter[str] = Counter()
        with self._acquire_reader() as reader:
            self.topic_types = {connection.topic: connection.msgtype for connection in reader.connections}
            for connection in reader.connections:
                self.message_counts[connection.topic] += connection.msgcount

    def read_records(self, topics: Collection[str]) -> Iterator[StorageRecord]:
        with self._acquire_reader() as reader:
            for connection, time_ns, data in reader.messages(
                [candidate for candidate in reader.connections if candidate.topic in topics]
            ):
                yield StorageRecord(time_ns, connection.topic, data)

    def release_handles(self) -> None:
        while self._idle_readers:
            self._idle_readers.pop().close()

    @contextmanager
    def _acquire_reader(self) -> Iterator[Reader]:
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = Reader(self._path)
            reader.open()
        try:
            yield reader
        finally:
            self._idle_readers.append(reader)


def _prepare_readable_file(file: Path, temporary_stem: Path) -> Path:
    """Return `file`, or a temporary copy or link that the readers can open."""
    if file.suffix == ".zstd":
        decompressed_path = temporary_stem.with_suffix(file.suffixes[-2])
        with zstd.open(file, "rb") as source, decompressed_path.open("wb") as target, suppress(EOFError):
            shutil.copyfileobj(source, target, COPY_BUFFER_BYTES)
        return decompressed_path
    copy_path = temporary_stem.with_suffix(file.suffix)
    if log_suffixes := find_sqlite_logs(file):
        recover_sqlite_logs(file, log_suffixes, copy_path)
        return copy_path
    if set("?#%") & set(str(file)):  # rosbags puts the path into an sqlite URI without escaping
        copy_path.symlink_to(file.resolve())
        return copy_path
    return file
