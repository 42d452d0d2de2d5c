"""Writes a rosbag2 recording that `ros2 bag play` accepts."""

from pathlib import Path
from types import TracebackType
from typing import Any, Final, Self

from rosbags.interfaces import (
    Connection,
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

from delta_perception.interfaces import load_typestore

# Version 9 stores its QoS profiles in a format that releases before Jazzy cannot read.
METADATA_VERSION: Final = 8
LATCHED_QOS = Qos(
    history=QosHistory.KEEP_LAST,
    depth=1,
    reliability=QosReliability.RELIABLE,
    durability=QosDurability.TRANSIENT_LOCAL,
    deadline=QosTime(0, 0),
    lifespan=QosTime(0, 0),
    liveliness=QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=QosTime(0, 0),
    avoid_ros_namespace_conventions=False,
)


class BagWriter:
    """Writes a new MCAP bag with message definitions to `directory`. `compress` enables zstd chunks."""

    def __init__(self, directory: Path, *, compress: bool = False) -> None:
        self._connections: dict[str, Connection] = {}
        self._writer = Writer(directory, version=METADATA_VERSION, storage_plugin=StoragePlugin.MCAP)
        if compress:
            self._writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)

    def write(self, topic: str, time_ns: int, message: Any, *, latched: bool = False) -> None:
        """Write `message`, from `build_bag_message`, to `topic` with the recording time `time_ns`."""
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(
                topic,
                message.__msgtype__,
                typestore=load_typestore(),
                offered_qos_profiles=[LATCHED_QOS] if latched else [],
            )
        data = load_typestore().serialize_cdr(message, message.__msgtype__)
        self._writer.write(self._connections[topic], time_ns, data)

    def __enter__(self) -> Self:
        self._writer.open()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._writer.__exit__(error_type, error, traceback)


def list_bag_files(directory_name: str) -> list[str]:
    """Return the names of the files that a BagWriter creates in a directory named `directory_name`."""
    return ["metadata.yaml", f"{directory_name}.mcap"]
