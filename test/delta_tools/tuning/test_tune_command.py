"""`tune` with a tiny detector whose narrow box depends on the image content."""

import cv2
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from delta_perception.errors import InputError
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY, ModelFile
from delta_tools.cli import app
from test.support import bags
from test.support.bags import HEIGHT, WIDTH, BagBuilder
from test.support.lift_splat_models import TINY_BOXES, TINY_VOXELS, write_tiny_lift_splat
from test.support.tiny_model import write_tiny_model

CLIP_LENGTH = 9


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def write_sensitive_model(directory):
    path = write_tiny_model(directory, box=(0.3, 0.5, 0.003, 0.5)) / "model.safetensors"
    weights = load_file(path)
    weights["model.backbone.conv_encoder.model.conv1.weight"] *= 30
    weights["bbox_predictor.layers.2.weight"][0] *= 30
    save_file({key: value.clone() for key, value in weights.items()}, path)
    return directory


@pytest.fixture(scope="module")
def model_options(tmp_path_factory):
    return ["--model", write_sensitive_model(tmp_path_factory.mktemp("model")), "--input-size", HEIGHT, WIDTH]


def write_bag(directory, static_frame_count, moving_frame_count, cameras="abcd"):
    def make_image(index):
        rng = np.random.default_rng(max(index + 1 - static_frame_count, 0))
        pixels = cv2.resize(rng.integers(0, 256, (2, 3, 3), np.uint8), (WIDTH, HEIGHT))
        return pixels | np.random.default_rng(index).integers(0, 2, pixels.shape, np.uint8)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bags, "make_image", make_image)
        builder = BagBuilder(static_frame_count + moving_frame_count)
        for name in cameras:
            builder.add_camera(name)
        return builder.save(directory)


def test_tuning_selects_clip_with_motion_and_writes_replayable_model(tmp_path, model_options, device):
    bag, output_path = write_bag(tmp_path / "bag", CLIP_LENGTH, CLIP_LENGTH), tmp_path / "tuned.safetensors"
    output = run_cli(
        "tune", bag, "--out", output_path, "--max-frames", CLIP_LENGTH, "--device", device, *model_options
    )
    assert f"Tuned on 6 frame sets from number {CLIP_LENGTH} on" in output
    tuned = ModelFile.read(output_path)
    held_out = tuned.notes["tuning"]["held_out"]
    assert tuned.thresholds[ENCODER_KEY].input > 0
    assert held_out["error"] <= 0.015

    assert (tuned.settings["input_size"], tuned.rig.cameras[0].name) == ([HEIGHT, WIDTH], "a")
    assert cv2.imread(str(tmp_path / "tuned_tuning.png")).std() > 0
    retune_options = [
        "--model",
        output_path,
        "--out",
        tmp_path / "again",
        "--max-frames",
        CLIP_LENGTH,
        "--device",
        device,
    ]
    assert "the new file keeps them" in run_cli("tune", bag, *retune_options)
    replay = ["replay", bag, "--model", output_path, "--no-preview", "--device", device]
    assert "18 frame sets" in run_cli(*replay, "--out", tmp_path / "results")


@pytest.mark.parametrize("config", [TINY_BOXES, TINY_VOXELS], ids=["boxes", "voxels"])
def test_lift_splat_encoder_and_decoder_are_tuned_without_changing_hash(tmp_path, config, device):
    untuned_path, output_path = write_tiny_lift_splat(tmp_path / "plain", config), tmp_path / "tuned"
    run_cli(
        "tune",
        write_bag(tmp_path / "bag", 0, CLIP_LENGTH, "a"),
        "--model",
        untuned_path,
        "--out",
        output_path,
        "--device",
        device,
    )
    tuned = ModelFile.read(output_path)
    assert tuned.hash == ModelFile.read(untuned_path).hash
    assert all(any(tuned.thresholds[key].layers.values()) for key in (ENCODER_KEY, DECODER_KEY))
    assert tuned.notes["tuning"]["held_out"]["error"] <= 0.015


@pytest.mark.parametrize(
    ("static_frame_count", "options"), [(CLIP_LENGTH, []), (0, ["--classes", "car"]), (0, ["--camera", "a"])]
)
def test_bag_without_motion_or_enough_detections_is_rejected(
    tmp_path, model_options, static_frame_count, options
):
    bag = write_bag(tmp_path / "bag", static_frame_count, CLIP_LENGTH - static_frame_count)
    with pytest.raises(InputError, match="any threshold would pass"):
        run_cli("tune", bag, "--out", tmp_path / "tuned", "--device", "cpu", *model_options, *options)
    assert list(tmp_path.iterdir()) == [bag]


@pytest.mark.parametrize(
    ("existing", "options", "cause"),
    [
        ("tuned.safetensors", ["--overwrite"], "never replaced"),
        ("tuned_tuning.png", [], "--overwrite"),
        ("other", ["--budget", "nan"], "budget"),
        ("other", ["--dense"], "--dense"),
        ("other", [], "at least 9 frame sets"),
    ],
)
def test_invalid_arguments_are_rejected_before_tuning(tmp_path, model_options, existing, options, cause):
    (tmp_path / existing).write_text("existing content")
    with pytest.raises(InputError, match=cause):
        run_cli(
            "tune",
            write_bag(tmp_path / "bag", 0, 3),
            "--out",
            tmp_path / "tuned.safetensors",
            *model_options,
            *options,
        )
    assert (tmp_path / existing).read_text() == "existing content"
