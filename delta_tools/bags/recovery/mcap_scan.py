"""Reads an MCAP file sequentially when its index is missing or unusable."""

import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from delta_tools.bags.records import MAX_CHUNK_BYTES, StorageFile, StorageRecord, decompress_chunk

MAGIC = b"\x89MCAP0\r\n"
FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, DATA_END = 0x02, 0x03, 0x04, 0x05, 0x06, 0x0F
RECORD_HEADER = struct.Struct("<BQ")  # the opcode and the length
MESSAGE_HEADER = struct.Struct("<H4xQ8x")  # the channel and the time of recording
CHUNK_HEADER = struct.Struct("<24xI")  # the checksum


class McapScanner(StorageFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.topic_types: dict[str, str] = {}
        self.message_counts: Counter[str] = Counter()
        self.is_truncated = True
        self._topics: dict[int, str] = {}
        schemas: dict[int, str] = {}
        for opcode, content in self._scan_records():
            if opcode == SCHEMA:
                schemas[int.from_bytes(content[:2], "little")] = _parse_string(content, 2)[0]
            elif opcode == CHANNEL:
                channel, schema = struct.unpack_from("<HH", content)
                topic, end = _parse_string(content, 4)
                encoding = _parse_string(content, end)[0]
                self._topics[channel] = topic
                self.topic_types[topic] = schemas.get(schema, "") + (
                    "" if encoding == "cdr" else f" as {encoding}"
                )
            elif opcode == MESSAGE and (
                message_topic := self._topics.get(MESSAGE_HEADER.unpack_from(content)[0])
            ):
                self.message_counts[message_topic] += 1
            elif opcode in (DATA_END, FOOTER):
                self.is_truncated = False
                break

    def read_records(self, topics: Collection[str]) -> Iterator[StorageRecord]:
        for opcode, content in self._scan_records():
            if opcode == MESSAGE:
                channel, time_ns = MESSAGE_HEADER.unpack_from(content)
                if (topic := self._topics.get(channel, "")) in topics:
                    yield StorageRecord(time_ns, topic, content[MESSAGE_HEADER.size :])

    def _scan_records(self) -> Iterator[tuple[int, bytes]]:
        """Yield (opcode, content) of each complete record, in chunks too, up to the first corrupt one."""
        with self._path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ValueError("it lacks the MCAP signature")
            for opcode, content, is_complete in _read_raw_records(file):
                if opcode != CHUNK:
                    if is_complete:
                        yield opcode, content
                elif (chunk_records := _unpack_chunk(content, is_complete)) is None:
                    return
                else:
                    yield from (
                        (opcode, body)
                        for opcode, body, is_complete in _read_raw_records(BytesIO(chunk_records))
                        if is_complete
                    )


def _read_raw_records(file: BinaryIO) -> Iterator[tuple[int, bytes, bool]]:
    while len(header := file.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
        opcode, length = RECORD_HEADER.unpack(header)
        # A power failure can leave the last blocks of the file zero-filled.
        if not opcode or length > MAX_CHUNK_BYTES or (opcode == MESSAGE and length < MESSAGE_HEADER.size):
            return
        content = file.read(length)
        yield opcode, content, len(content) == length


def _unpack_chunk(chunk: bytes, is_complete: bool) -> bytes | None:
    """Return the decompressed records of `chunk`, or None if it is corrupt."""
    with suppress(Exception):  # each decompressor has its own exception types
        [checksum] = CHUNK_HEADER.unpack_from(chunk)
        compression, end = _parse_string(chunk, CHUNK_HEADER.size)
        chunk_records = decompress_chunk(chunk[end + 8 :], compression)
        if not (is_complete and checksum) or zlib.crc32(chunk_records) == checksum:
            return chunk_records
    return None


def _parse_string(content: bytes, offset: int) -> tuple[str, int]:
    """Return the length-prefixed string at `offset`, and the offset of its end."""
    end = offset + 4 + struct.unpack_from("<I", content, offset)[0]
    return content[offset + 4 : end].decode(errors="replace"), end
