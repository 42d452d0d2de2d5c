"""Additional DDS participants for raw images.

Fast DDS has one receive thread per participant and transport, which copies every byte. With a single
participant, images that are sent simultaneously would queue.
"""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import rclpy
from rclpy.context import Context
from rclpy.node import Node
from rclpy.parameter import Parameter

CONSECUTIVE_TOPIC_COUNT = 2  # a camera's colour and depth
MAX_RECEIVERS = 4
# Each participant allocates a shared-memory segment, and must leave space for drivers that start later.
SHARED_MEMORY_DIRECTORY, MIN_FREE_BYTES = Path("/dev/shm"), 1 << 30


def get_owner_name(node_name: str) -> str:
    """Return the name of the node that owns the hidden receiver `node_name`. Other names are unchanged."""
    return re.sub(r"^_(.+)_images_\d+$", r"\1", node_name)


class ReceiverPool:
    """Distributes topics over receivers: `node` itself, then hidden nodes that `resources` destroys."""

    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._nodes, self._resources, self._topic_count = [node], resources, 0
        is_fast_dds = rclpy.get_rmw_implementation_identifier().startswith("rmw_fastrtps")
        has_free_memory = (
            SHARED_MEMORY_DIRECTORY.is_dir()
            and shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free >= MIN_FREE_BYTES
        )
        self._max_receivers = MAX_RECEIVERS if is_fast_dds and has_free_memory else 1

    def assign_receiver(self) -> Node:
        index = self._topic_count // CONSECUTIVE_TOPIC_COUNT % self._max_receivers
        self._topic_count += 1
        if index == len(self._nodes):
            self._nodes.append(self._create_hidden_node(index))
        return self._nodes[index]

    def _create_hidden_node(self, index: int) -> Node:
        owner, context = self._nodes[0], Context()
        context.init(initialize_logging=False, domain_id=owner.context.get_domain_id())
        self._resources.callback(context.try_shutdown)
        node = Node(
            f"_{owner.get_name()}_images_{index}",
            context=context,
            namespace=owner.get_namespace(),
            use_global_arguments=False,
            enable_rosout=False,
            start_parameter_services=False,
            parameter_overrides=[Parameter("start_type_description_service", value=False)],
        )
        self._resources.callback(node.destroy_node)
        return node
