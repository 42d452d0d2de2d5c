"""Reading and writing bags, without ROS."""

from delta_tools.bags.reader import Bag, BagMessage, Topic
from delta_tools.bags.writer import BagWriter

__all__ = ["Bag", "BagMessage", "BagWriter", "Topic"]
