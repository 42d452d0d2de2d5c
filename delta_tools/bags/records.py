"""Records in a bag: their message type names, and the interface of the storage format readers."""

import bz2
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import lz4.frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
OCCUPANCY_GRID = "nav_msgs/msg/OccupancyGrid"
DETECTIONS = "vision_msgs/msg/Detection3DArray"

MAX_CHUNK_BYTES = 1 << 30
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "bz2": bz2.BZ2Decompressor,
}


class StorageRecord(NamedTuple):
    """A serialized message, with its topic and time of recording."""

    time_ns: int
    topic: str
    data: bytes


class StorageFile(ABC):
    """The reader of one storage file."""

    topic_types: dict[str, str]  # by topic
    message_counts: Counter[str]
    is_truncated: bool

    @abstractmethod
    def read_records(self, topics: Collection[str]) -> Iterator[StorageRecord]: ...

    def release_handles(self) -> None:  # noqa: B027
        """Close any handles that are kept open between reads."""


def normalize_type_name(name: str) -> str:
    """Return `name` as `package/msg/Type`. The first rosbag2 releases wrote `sensor_msgs/Image`."""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


def decompress_chunk(data: bytes, compression: str) -> bytes:
    """Decompress `data`. For a truncated chunk, return the recoverable prefix."""
    if compression in ("", "none"):
        return data
    if compression not in DECOMPRESSORS:
        raise ValueError(f"its compression, {compression!r}, is unknown")
    decompressor, blocks = DECOMPRESSORS[compression](), []
    block_bytes = 1 << 22  # lz4 allocates the full output limit on each call
    while not decompressor.eof and (block := decompressor.decompress(data, block_bytes)):
        blocks.append(block)
        data = b""
        if len(blocks) * block_bytes > MAX_CHUNK_BYTES:
            raise ValueError(f"a chunk is over {MAX_CHUNK_BYTES:,} bytes")
    return b"".join(blocks)
