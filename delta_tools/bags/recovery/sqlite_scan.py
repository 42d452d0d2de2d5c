"""Reads an SQLite storage file that is truncated, or whose last messages are still in its log files."""

import shutil
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from delta_tools.bags.records import StorageFile, StorageRecord

SQLITE_PAGE_COUNT = slice(28, 32)  # in the file's header
SQLITE_JOURNAL_SUFFIXES = ("-wal", "-journal")


class SqliteScanner(StorageFile):
    """Reads the rows that are still reachable in a truncated database."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with closing(self._connect()) as database:
            topics = database.execute("SELECT id, name, type FROM topics").fetchall()
            [(page_bytes,)] = database.execute("PRAGMA page_size")
        with path.open("rb") as file:
            page_count = int.from_bytes(file.read(SQLITE_PAGE_COUNT.stop)[SQLITE_PAGE_COUNT], "big")
        self.is_truncated = path.stat().st_size < page_count * page_bytes
        self._topic_names = {topic_id: name for topic_id, name, _ in topics}
        self.topic_types = {name: type_name for _, name, type_name in topics}
        self.message_counts = Counter(record.topic for record in self.read_records(self.topic_types))

    def read_records(self, topics: Collection[str]) -> Iterator[StorageRecord]:
        topic_ids = ",".join(
            str(int(topic_id)) for topic_id, name in self._topic_names.items() if name in topics
        )
        query = f"SELECT timestamp, topic_id, data FROM messages NOT INDEXED WHERE topic_id IN ({topic_ids})"
        with closing(self._connect()) as database:
            try:
                for time_ns, topic_id, data in database.execute(query):
                    yield StorageRecord(time_ns, self._topic_names[topic_id], data)
            except sqlite3.DatabaseError:
                self.is_truncated = True

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self._path.absolute().as_uri()}?immutable=1"
        database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        # This pragma also makes SQLite accept a file that is shorter than its header declares.
        database.execute("PRAGMA writable_schema = ON")
        return database


def find_sqlite_logs(database_path: Path) -> list[str]:
    """Return the SQLITE_JOURNAL_SUFFIXES for which `database_path` has a non-empty log file."""
    log_paths = {suffix: Path(f"{database_path}{suffix}") for suffix in SQLITE_JOURNAL_SUFFIXES}
    return [suffix for suffix, path in log_paths.items() if path.is_file() and path.stat().st_size]


def recover_sqlite_logs(database_path: Path, log_suffixes: list[str], output_path: Path) -> None:
    """Copy a database and its log files to `output_path`, and apply the logs to the copy.

    Applying the logs modifies the database, and the original must stay unchanged.
    """
    for suffix in ("", *log_suffixes):
        shutil.copyfile(f"{database_path}{suffix}", f"{output_path}{suffix}")
    with closing(sqlite3.connect(output_path)) as database, suppress(sqlite3.DatabaseError):
        database.execute("PRAGMA journal_mode = DELETE")
