"""Runs the real default model on a short clip from the middle of each scene. Benchmarks use full scenes."""

import json
from functools import cache

import pytest

from test.support.command_line import run_cli
from test.support.recordings import make_recording
from test.support.tiny_model import get_model_source

pytestmark = pytest.mark.timeout(1800)

CLIPS = {"terrace": {"start": 149, "count": 7}, "plaza": {"start": 400, "count": 12}}
# The dense network is stateless, so it needs only the labelled frame sets.
LABELLED_ONLY = {"terrace": {"start": 149, "count": 3, "step": 3}, "plaza": CLIPS["plaza"]}
MIN_MODA = {"terrace": 0.90, "plaza": 0.82}


@pytest.fixture(scope="module")
def evaluator(data_directory, tmp_path_factory):
    @cache
    def evaluate_scene(scene, device, *, dense=False, brightness=1.0):
        directory, clip = tmp_path_factory.mktemp(scene), (LABELLED_ONLY if dense else CLIPS)[scene]
        recording = make_recording(data_directory, scene, directory / "bag", brightness=brightness, **clip)
        options = [*recording.scoring_options, "--device", device, "--model", get_model_source()]
        assert (
            run_cli("evaluate", recording.bag, "--out", directory / "out", *options, *["--dense"] * dense)
            == 0
        )
        [report] = json.loads((directory / "out" / "report.json").read_text())["bags"]
        return report["labels"]["objects"], report

    return evaluate_scene


def compute_moda_resolution(scores):
    """Return the MODA step of one label, which in a clip can exceed the tolerance for a full scene."""
    return 1.001 / scores["labels"]


@pytest.mark.parametrize("scene", CLIPS)
def test_moda_meets_the_minimum(evaluator, scene, device):
    scores, report = evaluator(scene, device)
    assert report["frame_sets"] == CLIPS[scene]["count"]
    assert scores["labels"] >= 15
    assert scores["moda"] >= MIN_MODA[scene]


@pytest.mark.parametrize("scene", CLIPS)
def test_sparse_accuracy_matches_dense_accuracy(evaluator, scene, device):
    sparse, sparse_report = evaluator(scene, device)
    dense, dense_report = evaluator(scene, device, dense=True)
    assert sparse["labels"] == dense["labels"]
    assert sparse["moda"] >= dense["moda"] - max(0.01, compute_moda_resolution(dense))
    assert dense_report["work_skipped"] == 0
    # At 3 Hz so much of terrace changes that the engine may correctly switch to dense mode.
    assert scene == "terrace" or sparse_report["work_skipped"] > 0.5


@pytest.mark.parametrize("scene", CLIPS)
def test_accuracy_is_preserved_at_one_tenth_brightness(evaluator, scene, device):
    normal, dimmed = evaluator(scene, device)[0], evaluator(scene, device, brightness=0.1)[0]
    assert dimmed["moda"] >= normal["moda"] - max(0.03, compute_moda_resolution(normal))


def test_replay_output_is_deterministic(data_directory, tmp_path, device):
    recording = make_recording(data_directory, "plaza", tmp_path / "bag", **CLIPS["plaza"])
    options = [*recording.area_option, "--device", device, "--model", get_model_source(), "--no-preview"]
    for run_name in ("first", "second"):
        assert run_cli("replay", recording.bag, "--out", tmp_path / run_name, *options) == 0
    for name in ("detections.csv", "bev_bag/bev_bag.mcap"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
