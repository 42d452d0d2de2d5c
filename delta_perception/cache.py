"""The cache directory, for files that can be regenerated or downloaded again."""

import os
import tempfile
from pathlib import Path


def get_cache_directory(name: str) -> Path:
    """Return `$XDG_CACHE_HOME/delta_perception/NAME`, creating the directory if it is missing."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "delta_perception" / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` by renaming a temporary file, so that no process reads a partial file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging_directory:
        staging_path = Path(staging_directory) / path.name
        staging_path.write_bytes(content)
        staging_path.replace(path)
