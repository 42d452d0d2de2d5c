import pytest

from delta_perception.errors import InputError
from delta_tools.output_directory import stage_output_directory

OUTPUT_FILES = ("report.json", "preview.mp4", "bag/metadata.yaml")


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()
    }


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_output(directory, *, overwrite=False, fail=False):
    with stage_output_directory(directory, OUTPUT_FILES, overwrite=overwrite) as staging_directory:
        write_files(staging_directory, {"report.json": "new", "bag/metadata.yaml": "new"})
        if fail:
            raise KeyboardInterrupt


def test_non_empty_directory_is_rejected_without_overwrite(tmp_path):
    write_files(tmp_path, {"report.json": "old"})
    with pytest.raises(InputError, match="--overwrite"):
        write_output(tmp_path)
    assert read_files(tmp_path) == {"report.json": "old"}


def test_overwrite_replaces_only_output_files(tmp_path):
    write_files(
        tmp_path, {"report.json": "old", "preview.mp4": "old", "notes.txt": "user", "bag/notes": "user"}
    )
    write_output(tmp_path, overwrite=True)
    assert read_files(tmp_path) == {
        "report.json": "new",
        "bag/metadata.yaml": "new",
        "notes.txt": "user",
        "bag/notes": "user",
    }


def test_failed_run_removes_created_directories(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path / "runs" / "first", fail=True)
    assert not list(tmp_path.iterdir())


def test_failed_run_preserves_existing_results(tmp_path):
    write_files(tmp_path, {"report.json": "old"})
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path, overwrite=True, fail=True)
    assert read_files(tmp_path) == {"report.json": "old"}


def test_stale_staging_directory_is_ignored(tmp_path):
    write_files(tmp_path, {".unfinished-abc/report.json": "partial"})
    write_output(tmp_path)
    assert (tmp_path / "report.json").read_text() == "new"


@pytest.mark.parametrize("name", ["existing", "existing/child"])
def test_output_path_that_conflicts_with_a_file_is_rejected(tmp_path, name):
    write_files(tmp_path, {"existing": "user"})
    with pytest.raises(InputError, match="existing"):
        write_output(tmp_path / name, overwrite=True)
