"""Tests of ROS 1 bags, and of recovery from a recorder crash in every storage format."""

import shutil
import sqlite3
import struct
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.convert import convert

from delta_perception.errors import InputError
from delta_perception.interfaces import build_bag_message, load_typestore
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from delta_tools.bags.records import zstd
from test.support.bags import BagBuilder

STRING_TYPE = "std_msgs/msg/String"
FORMATS = ["mcap", "mcap-zstd", "mcap-file", "db3", "db3-file", "bag", "bag-lz4", "bag-bz2"]


def generate_texts(count, size=10_000):
    random = np.random.default_rng(0)
    return [f"{index} {random.bytes(size // 2).hex()}" for index in range(count)]


def write_storage_file(directory, storage_format, messages):
    """Write `messages`, (topic, time_ns, text). Return the storage file, without metadata.yaml."""
    storage, _, compression = storage_format.partition("-")
    if storage == "bag":
        directory.mkdir()
        writer, serialize = rosbag1.Writer(directory / "run.bag"), load_typestore().serialize_ros1
        writer.chunk_threshold = 100_000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if storage == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer, serialize = (
            rosbag2.Writer(directory, version=8, storage_plugin=plugin),
            load_typestore().serialize_cdr,
        )
        if compression == "zstd":
            writer.set_compression(rosbag2.CompressionMode.STORAGE, rosbag2.CompressionFormat.ZSTD)
    with writer:
        topics = dict.fromkeys(topic for topic, _, _ in messages)
        connections = {
            topic: writer.add_connection(topic, STRING_TYPE, typestore=load_typestore()) for topic in topics
        }
        for topic, time_ns, text in messages:
            writer.write(
                connections[topic],
                time_ns,
                serialize(build_bag_message(STRING_TYPE, {"data": text}), STRING_TYPE),
            )
    (directory / "metadata.yaml").unlink(missing_ok=True)
    [file] = directory.iterdir()
    if compression == "file":
        file.write_bytes(zstd.compress(file.read_bytes()))
        return file.rename(f"{file}.zstd")
    return file


def make_text_messages(texts):
    return [("/text", index + 1, text) for index, text in enumerate(texts)]


def read_texts(path):
    with Bag(path) as bag:
        return [message.parse_message().data for message in bag.read_messages()], bag.warnings


@pytest.mark.parametrize("storage_format", FORMATS)
def test_truncated_file_is_read_partially_with_a_warning(tmp_path, storage_format):
    expected = generate_texts(150)
    file = write_storage_file(tmp_path / "run", storage_format, make_text_messages(expected))
    assert read_texts(file) == (expected, [])
    content = file.read_bytes()
    for kept_fraction in (0.9, 0.5):
        file.write_bytes(content[: int(len(content) * kept_fraction)])
        actual, [warning] = read_texts(file.parent)
        assert actual == expected[: len(actual)]
        assert kept_fraction - 0.2 < len(actual) / len(expected) < 1
        assert f"{file.name} is corrupt or truncated" in warning
        assert f"{len(actual)} messages" in warning


@pytest.mark.parametrize("storage_format", FORMATS)
@pytest.mark.parametrize("size", [0, 40])
def test_file_without_complete_messages_is_rejected(tmp_path, storage_format, size):
    file = write_storage_file(tmp_path / "run", storage_format, make_text_messages(generate_texts(3)))
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=f"{file.name} is corrupt"):
        Bag(file)


def test_zero_filled_tail_is_treated_as_end_of_file(tmp_path):
    expected = generate_texts(250)
    file = write_storage_file(tmp_path / "run", "mcap-zstd", make_text_messages(expected))
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 2 // 3].ljust(len(content), b"\0"))
    actual, warnings = read_texts(file)
    assert len(actual) > 100
    assert actual == expected[: len(actual)]
    assert len(warnings) == 1


def test_ros1_bag_without_index_and_with_unclosed_chunk_is_recovered(tmp_path):
    expected = generate_texts(25)
    file = write_storage_file(tmp_path / "run", "bag", make_text_messages(expected))
    data = bytearray(file.read_bytes())
    offset = data.index(b"index_pos=") + 10
    data[offset : offset + 8] = bytes(8)
    offset = data.rindex(b"size=") + 5
    [size] = struct.unpack_from("<I", data, offset)
    data[offset : offset + 8] = bytes(8)  # the header's size, and the length of the data that follows
    file.unlink()
    Path(f"{file}.active").write_bytes(data[: offset + 8 + size - 100])
    actual, [warning] = read_texts(file.parent)
    assert actual == expected[:-1]
    assert "run.bag.active" in warning


def test_write_ahead_log_is_read_without_modifying_the_bag(tmp_path):
    file = write_storage_file(tmp_path / "run", "db3", make_text_messages(["first"]))
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        with database:
            database.execute("INSERT INTO messages SELECT id + 1, topic_id, 2, data FROM messages")
        crashed_directory = shutil.copytree(file.parent, tmp_path / "crashed")
    original_files = {path: path.read_bytes() for path in crashed_directory.iterdir()}
    assert read_texts(crashed_directory)[0] == ["first", "first"]
    assert {path: path.read_bytes() for path in crashed_directory.iterdir()} == original_files


def test_empty_storage_file_and_empty_metadata_are_skipped(tmp_path):
    write_storage_file(tmp_path / "run", "mcap", make_text_messages(["a"])).rename(
        tmp_path / "run" / "run_0.mcap"
    )
    (tmp_path / "run" / "run_0.mcap.zstd").write_bytes(b"half compressed")
    for name in ("run_1.mcap", "metadata.yaml"):
        (tmp_path / "run" / name).touch()
    actual, [metadata_warning, file_warning] = read_texts(tmp_path / "run")
    assert actual == ["a"]
    assert "metadata.yaml is corrupt" in metadata_warning
    assert "run_1.mcap is corrupt" in file_warning


def test_storage_file_missing_from_metadata_is_read(tmp_path):
    directory = BagBuilder(1).add_images("/a", "a").save(tmp_path / "run")
    write_storage_file(tmp_path / "more", "mcap", make_text_messages(["late"])).rename(
        directory / "run_1.mcap"
    )
    with Bag(directory) as bag:
        assert [message.topic for message in bag.read_messages()] == ["/a", "/text"]
    assert "does not list run_1.mcap" in bag.warnings[0]


def test_unknown_schema_encoding_does_not_prevent_reading(tmp_path):
    file = write_storage_file(tmp_path / "run", "mcap", make_text_messages(["a", "b"]))
    file.write_bytes(file.read_bytes().replace(b"ros2msg", b"flatbuf"))
    with Bag(file) as bag:
        assert bag.topics["/text"].count == len(list(bag.read_messages())) == 2
    assert not bag.warnings


def test_ros1_bag_with_overlapping_chunks_is_read_in_time_order(tmp_path):
    messages = [
        (f"/{name}", 2 * i + topic_index + 1, text)
        for topic_index, name in enumerate("ab")
        for i, text in enumerate(generate_texts(40))
    ]
    with Bag(write_storage_file(tmp_path / "run", "bag-lz4", messages)) as bag:
        assert [message.time_ns for message in bag.read_messages()] == list(range(1, 81))


def test_split_ros1_files_with_different_dates_are_one_recording(tmp_path):
    for index, second in enumerate((58, 59)):
        file = write_storage_file(tmp_path / str(index), "bag", make_text_messages([str(index)]))
        file.rename(tmp_path / f"run_2024-05-01-10-00-{second}_{index}.bag")
    assert read_texts(tmp_path) == (["0", "1"], [])


def test_converted_ros1_bag_has_the_same_frames_as_the_ros2_bag(tmp_path):
    original = BagBuilder().add_camera("a").add_camera("b", "image_raw/compressed").save(tmp_path / "ros2")
    convert([original], tmp_path / "ros1.bag", "", 9, None, "file", None, None, (), (), (), ())
    frame_sets = []
    for path in (original, tmp_path / "ros1.bag"):
        with Bag(path) as bag:
            frame_sets.append(list(FrameSetReader(bag, find_cameras(bag), BackboneSettings()).read()))
    assert len(frame_sets[1]) == 4
    for ros2_set, ros1_set in zip(*frame_sets, strict=True):
        for name, frame in ros2_set.frames.items():
            assert (ros1_set.frames[name].camera, ros1_set.stamp_ns) == (frame.camera, ros2_set.stamp_ns)
            np.testing.assert_array_equal(ros1_set.frames[name].pixels, frame.pixels)


@pytest.mark.parametrize("storage_format", ["mcap", "db3", "bag"])
@pytest.mark.parametrize("kept_fraction", [1, 0.9])
def test_peak_memory_is_independent_of_file_size(tmp_path, storage_format, kept_fraction):
    file = write_storage_file(tmp_path / "run", storage_format, make_text_messages(["x" * 300_000] * 100))
    with file.open("r+b") as stream:
        stream.truncate(int(file.stat().st_size * kept_fraction))
    tracemalloc.start()
    try:
        with Bag(file) as bag:
            total_bytes = sum(len(message.data) for message in bag.read_messages())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total_bytes > 25e6
    assert peak_bytes < 8e6
