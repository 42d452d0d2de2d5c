"""Locates the data files outside the Python packages: msg/, config/ and launch/."""

from functools import cache
from pathlib import Path

from delta_perception.errors import InputError


@cache
def get_share_directory() -> Path:
    """Return the checkout's root, or `share/delta_perception` in the pip or colcon install prefix."""
    package = Path(__file__).resolve().parent
    for directory in (package.parent, *(prefix / "share" / package.name for prefix in package.parents)):
        if (directory / "package.xml").is_file():
            return directory
    raise InputError(f"There is no share/{package.name} above {package}. Install the package again.")
