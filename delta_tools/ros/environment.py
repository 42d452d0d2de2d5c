"""The environment variables that configure DDS. Needs no ROS."""

import random
import socket
from collections.abc import Sequence

from delta_perception.errors import InputError
from delta_perception.ros.transport.dds_profile import get_large_message_environment

# Above 101, a domain's ports are in Linux's ephemeral port range.
CANDIDATE_DOMAIN_IDS = range(20, 102)


def build_isolated_environment(domain_ids: Sequence[int] = CANDIDATE_DOMAIN_IDS) -> dict[str, str]:
    """Return the variables that restrict a ROS graph to localhost and an unused one of `domain_ids`."""
    return {
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_DOMAIN_ID": str(_find_unused_domain_id(domain_ids)),
        "ROS_STATIC_PEERS": "",
        "ROS_DISCOVERY_SERVER": "",
        **get_large_message_environment(),
    }


def _find_unused_domain_id(domain_ids: Sequence[int]) -> int:
    for domain_id in random.sample(domain_ids, len(domain_ids)):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.bind(("127.0.0.1", 7410 + 250 * domain_id))  # the port of a domain's first participant
            except OSError:
                continue
            return domain_id
    raise InputError(
        f"Every ROS domain on this computer is in use ({len(domain_ids)} values of ROS_DOMAIN_ID tried). "
        "Stop some ROS programs."
    )
