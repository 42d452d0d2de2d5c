"""Safe command output: a directory that is complete or absent, and CSV cells with formulas escaped."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from delta_perception.errors import InputError

STAGING_PREFIX = ".unfinished-"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


@contextmanager
def stage_output_directory(
    output_directory: Path, output_files: Collection[str], *, overwrite: bool
) -> Iterator[Path]:
    """Yield a staging directory, whose files move into `output_directory` if the block succeeds.

    `output_files` are the relative paths of all files that the command can write. Only these are replaced or
    removed, so that no stale output of an earlier run remains among the new files.
    """
    _check_available(output_directory, overwrite)
    created_directories = [
        directory for directory in (output_directory, *output_directory.parents) if not directory.exists()
    ]
    try:
        with _create_staging_directory(output_directory) as staging_directory:
            yield Path(staging_directory)
            _check_available(output_directory, overwrite)  # another run may have finished meanwhile
            for name in output_files:
                (output_directory / name).unlink(missing_ok=True)
                if (staged_file := Path(staging_directory, name)).exists():
                    (output_directory / name).parent.mkdir(exist_ok=True)
                    shutil.move(staged_file, output_directory / name)
    except BaseException:
        for directory in created_directories:
            with suppress(OSError):
                directory.rmdir()
        raise


def _create_staging_directory(output_directory: Path) -> TemporaryDirectory[str]:
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        return TemporaryDirectory(prefix=STAGING_PREFIX, dir=output_directory)
    except OSError as error:
        raise InputError(
            f"Cannot write to {output_directory}: {error.strerror}. Choose another directory."
        ) from error


def _check_available(output_directory: Path, overwrite: bool) -> None:
    if not output_directory.exists():
        return
    if not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file. Give a directory for the output.")
    # The staging directory of a killed run does not block the next run.
    if not overwrite and any(
        not entry.name.startswith(STAGING_PREFIX) for entry in output_directory.iterdir()
    ):
        raise InputError(
            f"{output_directory} exists and is not empty. Choose another directory, or pass --overwrite to "
            "replace existing results there (other files are kept)."
        )


def escape_cell(cell: str) -> str:
    """Escape a CSV cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(FORMULA_PREFIXES) else cell


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`."""
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell
