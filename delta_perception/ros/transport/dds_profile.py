"""The Fast DDS profile that camera images and lossy links need. Needs no ROS."""

import os

from delta_perception.shared_files import get_share_directory

# Fast DDS 2 reads the first variable, and Fast DDS 3, which spells one key differently, the second.
PROFILE_FILES = {
    "FASTRTPS_DEFAULT_PROFILES_FILE": "fastdds_large_messages.xml",
    "FASTDDS_DEFAULT_PROFILES_FILE": "fastdds3_large_messages.xml",
}


def get_profile_variables() -> dict[str, str]:
    return {
        variable: str(get_share_directory() / "config" / name) for variable, name in PROFILE_FILES.items()
    }


def get_large_message_environment() -> dict[str, str]:
    """Return the variables that select the profile, or none if the user has already selected one."""
    return {} if any(map(os.environ.get, PROFILE_FILES)) else get_profile_variables()


def enable_large_message_profile() -> None:
    os.environ.update(get_large_message_environment())
