import csv
import json

import pytest

from test.support.bags import HEIGHT, WIDTH, BagBuilder
from test.support.command_line import run_cli
from test.support.tiny_model import write_tiny_model


@pytest.fixture(scope="package")
def model_options(tmp_path_factory):
    """Options for a model that detects one person in every image."""
    model_directory = write_tiny_model(tmp_path_factory.mktemp("model"))
    return ["--model", model_directory, "--input-size", HEIGHT, WIDTH, "--area", -1, 9, -4, 3]


@pytest.fixture(scope="package")
def bag(tmp_path_factory):
    return BagBuilder().add_camera("a").save(tmp_path_factory.mktemp("input") / "bag")


@pytest.fixture(scope="package")
def detections_csv(bag, model_options, tmp_path_factory):
    """The detections.csv of a replay, used as labels that match every detection."""
    output_directory = tmp_path_factory.mktemp("replayed")
    assert run_cli("replay", bag, "--out", output_directory, "--no-preview", "--dense", *model_options) == 0
    return output_directory / "detections.csv"


@pytest.fixture(scope="package")
def person_position(detections_csv):
    with detections_csv.open() as file:
        row = next(csv.DictReader(file))
    return float(row["x"]), float(row["y"])


@pytest.fixture
def evaluate_command(model_options, tmp_path):
    """A function that runs `evaluate`, and returns the exit status or error text, and report.json."""

    def run_evaluate(*arguments, dense=True):
        output_directory = tmp_path / "out"
        status = run_cli(
            "evaluate",
            "--out",
            output_directory,
            "--overwrite",
            *model_options,
            *["--dense"] * dense,
            *arguments,
        )
        return status, json.loads(
            (output_directory / "report.json").read_text()
        ) if output_directory.exists() else None

    return run_evaluate
