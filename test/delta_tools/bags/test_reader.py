import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from delta_perception.errors import InputError
from delta_perception.interfaces import build_bag_message
from delta_tools.bags import Bag, BagWriter

MESSAGE_COUNTS = {
    "ait_images": 3,
    "bagel_db3_zstd": 6,
    "bagel_db3_zstd/part_0.db3.zstd": 6,
    "bagel_mcap_zstd": 6,
    "bagel_mcap_zstd/part_0.mcap.zstd": 6,
    "dashing_cdr_test": 7,
    "evo_tf": 518,
    "evo_tf/metadata.yaml": 518,
    "foxy_empty": 0,
    "humble_split": 6074,
    "humble_split/wbag_0.db3": 1246,
    "iron_mcap": 7,
    "iron_mcap/cdr_test_0.mcap": 7,
    "jazzy_mcap_services": 10,
    "zstd_message_split": 1127,
    "zstd_message_split/message_compression_0.db3": 380,
}


@pytest.fixture
def bag_copier(data_directory, tmp_path):
    def copy_bag(name):
        (tmp_path / name).mkdir()
        for file in (data_directory / "rosbags" / name).iterdir():
            shutil.copyfile(file, tmp_path / name / file.name)
        return tmp_path / name

    return copy_bag


def write_texts(directory, texts):
    with BagWriter(directory) as writer:
        for time_ns, text in enumerate(texts):
            writer.write("/text", time_ns, build_bag_message("std_msgs/msg/String", {"data": text}))


@pytest.mark.parametrize(("name", "count"), MESSAGE_COUNTS.items())
def test_every_message_of_a_real_bag_is_read_as_cdr(data_directory, name, count):
    with Bag(data_directory / "rosbags" / name) as bag:
        messages = list(bag.read_messages())
    assert len(messages) == count
    assert Counter(message.topic for message in messages) == Counter(
        {topic_name: topic.count for topic_name, topic in bag.topics.items()}
    )
    assert all(message.data[:2] == b"\x00\x01" for message in messages)
    assert not bag.warnings


def test_selected_topics_are_parsed_without_embedded_definitions(data_directory):
    with Bag(data_directory / "rosbags" / "zstd_message_split") as bag:
        texts = [message.parse_message().data for message in bag.read_messages(["/topic"])]
        assert not list(bag.read_messages(["/absent"]))
    assert len(texts) == 369
    assert all(text.startswith("Hello") for text in texts)


def test_storage_files_without_metadata_are_read_in_numeric_order(tmp_path):
    for index in range(12):
        write_texts(tmp_path / f"run_{index}", [str(index)])
        (tmp_path / f"run_{index}" / f"run_{index}.mcap").rename(tmp_path / f"run_{index}.mcap")
    with Bag(tmp_path) as bag:
        assert [int(message.parse_message().data) for message in bag.read_messages()] == list(range(12))


def test_multiple_recordings_in_one_directory_are_rejected(bag_copier):
    directory = bag_copier("dashing_cdr_test")
    (directory / "metadata.yaml").unlink()
    with pytest.raises(InputError, match="one recording"):
        Bag(directory)


@pytest.mark.parametrize("name", ["run #2", "what?", "100%25 sure", "größe"])
def test_directory_name_may_contain_special_characters(bag_copier, tmp_path, name):
    with Bag(bag_copier("ait_images").rename(tmp_path / name)) as bag:
        assert len(list(bag.read_messages())) == 3


def test_fewer_messages_than_declared_is_reported(bag_copier):
    directory = bag_copier("ait_images")
    with closing(sqlite3.connect(directory / "images.bag_0.db3")) as database, database:
        database.execute("DELETE FROM messages WHERE timestamp > 0")
    with Bag(directory) as bag:
        assert len(list(bag.read_messages())) == 1
    [warning] = bag.warnings
    assert "3 messages on /image, but only 1" in warning


def test_missing_storage_file_is_rejected(bag_copier):
    directory = bag_copier("humble_split")
    (directory / "wbag_3.db3").unlink()
    with pytest.raises(InputError, match=r"lacks wbag_3\.db3"):
        Bag(directory)
