"""Reads a ROS 1 bag (format 2.0) and converts its messages to ROS 2.

The reader in rosbags keeps an index entry per message in memory, and rejects a bag whose recorder crashed.
"""

import heapq
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rosbags.rosbag1.reader import Header, ReaderError, RecordType

from delta_perception.interfaces import load_typestore
from delta_perception.sync.sensor_input import TF_MESSAGE
from delta_tools.bags.records import (
    MAX_CHUNK_BYTES,
    StorageFile,
    StorageRecord,
    decompress_chunk,
    normalize_type_name,
)

MAGIC = b"#ROSBAG V2.0\n"
# Packages whose messages have the same fields as in ROS 2, except for the header's sequence number.
ROS2_COMPATIBLE_PACKAGES = ("sensor_msgs/", "nav_msgs/", "geometry_msgs/", "std_msgs/", "tf2_msgs/")


class _ChunkInfo(NamedTuple):
    start_ns: int
    position: int
    connections: tuple[int, ...]


class Ros1Bag(StorageFile):
    """Reads a ROS 1 bag by its index, or by a sequential scan if the index is missing or incomplete."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.topic_types: dict[str, str] = {}
        self._topics: dict[int, str] = {}
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ValueError("it lacks the signature of a ROS 1 bag of format 2.0")
            header, _ = next(_read_raw_records(file))
            if header.get("encryptor"):
                raise ValueError("it is encrypted")
            first_chunk_offset, index_offset = file.tell(), header.get_uint64("index_pos")
            if index_offset:
                self._read_index(file, index_offset)
            self.is_truncated = not index_offset or len(self._chunks) != header.get_uint32("chunk_count")
            if self.is_truncated:
                self._scan_chunks(file, first_chunk_offset)
        self._chunks.sort()

    def read_records(self, topics: Collection[str]) -> Iterator[StorageRecord]:
        """Yield records in time order. Chunks may overlap in time, as in a bag written topic by topic."""
        connection_ids = {connection_id for connection_id, topic in self._topics.items() if topic in topics}
        heap: list[tuple[int, int, int, str, bytes]] = []

        def pop_records_before(time_ns: float) -> Iterator[StorageRecord]:
            while heap and heap[0][0] < time_ns:
                recorded_ns, _, _, topic, data = heapq.heappop(heap)
                yield StorageRecord(recorded_ns, topic, self._to_cdr(topic, data))

        with self._path.open("rb") as file:
            for chunk in self._chunks:
                if connection_ids.isdisjoint(chunk.connections):
                    continue
                yield from pop_records_before(chunk.start_ns)
                file.seek(chunk.position)
                for record_index, (header, data) in enumerate(
                    _read_chunk_records(*next(_read_raw_records(file)))
                ):
                    if (
                        _get_opcode(header) == RecordType.MSGDATA
                        and (connection_id := header.get_uint32("conn")) in connection_ids
                    ):
                        entry = (
                            header.get_time("time"),
                            chunk.position,
                            record_index,
                            self._topics[connection_id],
                            data,
                        )
                        heapq.heappush(heap, entry)
        yield from pop_records_before(float("inf"))

    def _read_index(self, file: BinaryIO, position: int) -> None:
        self._reset_index()
        file.seek(position)
        for header, data in _read_raw_records(file):
            if _get_opcode(header) == RecordType.CONNECTION:
                self._add_connection(header, data)
            elif _get_opcode(header) == RecordType.CHUNK_INFO:
                counts = dict(struct.iter_unpack("<II", data))
                self._add_chunk(header.get_time("start_time"), header.get_uint64("chunk_pos"), counts)

    def _scan_chunks(self, file: BinaryIO, position: int) -> None:
        self._reset_index()
        file.seek(position)
        for chunk_header, chunk_data in _read_raw_records(file):
            if _get_opcode(chunk_header) == RecordType.CHUNK:
                times_ns, counts = [], Counter[int]()
                with suppress(Exception):  # each decompressor has its own exception types
                    for header, data in _read_chunk_records(chunk_header, chunk_data):
                        if _get_opcode(header) == RecordType.CONNECTION:
                            self._add_connection(header, data)
                        elif header.get_uint32("conn") in self._topics:
                            times_ns.append(header.get_time("time"))
                            counts[header.get_uint32("conn")] += 1
                self._add_chunk(min(times_ns, default=0), position, counts)
            position = file.tell()

    def _reset_index(self) -> None:
        self._chunks: list[_ChunkInfo] = []
        self.message_counts: Counter[str] = Counter()

    def _add_connection(self, header: Header, data: bytes) -> None:
        topic = "/" + header.get_string("topic").lstrip("/")
        type_name = normalize_type_name(
            Header.read(BytesIO(struct.pack("<I", len(data)) + data)).get_string("type")
        )
        self._topics[header.get_uint32("conn")] = topic
        type_name = TF_MESSAGE if type_name == "tf/msg/tfMessage" else type_name
        self.topic_types[topic] = (
            type_name if type_name.startswith(ROS2_COMPATIBLE_PACKAGES) else f"{type_name} of ROS 1"
        )

    def _add_chunk(self, start_ns: int, position: int, counts: dict[int, int]) -> None:
        self._chunks.append(_ChunkInfo(start_ns, position, tuple(counts)))
        for connection_id, count in counts.items():
            self.message_counts[self._topics[connection_id]] += count

    def _to_cdr(self, topic: str, data: bytes) -> bytes:
        """Convert `data` to CDR. On failure return empty bytes, which are invalid for every type."""
        with suppress(Exception):  # generated code can raise any exception type
            return bytes(load_typestore().ros1_to_cdr(data, self.topic_types[topic]))
        return b""


def _get_opcode(header: Header) -> int:
    return header.get_uint8("op")


def _read_raw_records(file: BinaryIO) -> Iterator[tuple[Header, bytes]]:
    """Yield (header, data) up to the first corrupt record. Only a chunk may be yielded truncated."""
    with suppress(ReaderError, struct.error, UnicodeDecodeError):
        while True:
            header = Header.read(file)
            [length] = struct.unpack("<I", file.read(4))
            is_chunk = _get_opcode(header) == RecordType.CHUNK
            # A recorder writes a chunk's length only when it closes the chunk.
            data = file.read(
                min(length, MAX_CHUNK_BYTES) if length or not is_chunk else _count_remaining_bytes(file)
            )
            if len(data) < length and not is_chunk:
                return
            yield header, data


def _count_remaining_bytes(file: BinaryIO) -> int:
    position = file.tell()
    end = file.seek(0, 2)
    return min(end - file.seek(position), MAX_CHUNK_BYTES)


def _read_chunk_records(header: Header, data: bytes) -> Iterator[tuple[Header, bytes]]:
    return _read_raw_records(BytesIO(decompress_chunk(data, header.get_string("compression"))))
