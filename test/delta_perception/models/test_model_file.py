from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from delta_perception.backbone_stage import BackboneStage
from delta_perception.engine import Thresholds
from delta_perception.errors import InputError
from delta_perception.models.model_file import ENCODER_KEY, ModelFile
from delta_perception.models.recorded_rig import RecordedRig
from delta_perception.models.registry import load_model, read_model
from delta_perception.settings import BackboneSettings
from test.support.scenes import INTRINSICS, make_camera
from test.support.tiny_model import write_tiny_model

# Backward-compatibility fixture: users have files in this format. Never regenerate it.
VERSION_1 = Path(__file__).with_name("version_1.safetensors")
RIG = RecordedRig((make_camera("front"), make_camera("back", (-1, 0, 2.5), yaw=180)))


def test_version_1_file_is_readable():
    model = ModelFile.read(VERSION_1)
    assert (model.architecture, model.settings, model.notes) == ("detr", {"classes": ["car"]}, {"a": "é"})
    assert model.hash == "1c9421cf58b46294"
    assert model.weights["weight"].tolist() == [[1.0, 2.5]]
    assert model.thresholds == {"image_half": Thresholds(0.25, {"conv1": 0.5}, dilation=3, refresh_frames=9)}
    assert [
        (camera.name, camera.intrinsics, camera.ground_from_camera[2][3]) for camera in model.rig.cameras
    ] == [
        ("front", INTRINSICS, 2.5),
        ("back", INTRINSICS, 2.5),
    ]


def test_tuned_detr_file_keeps_the_hash_and_provides_thresholds_settings_and_rig(tmp_path):
    directory, path = str(write_tiny_model(tmp_path)), tmp_path / "new" / "tuned.safetensors"
    original, thresholds = read_model(directory), Thresholds(0.2)
    stored_settings = {**original.settings, "classes": ["car"], "input_size": [64, 96]}
    replace(original, settings=stored_settings, thresholds={ENCODER_KEY: thresholds}, rig=RIG).write(path)
    settings, cpu = BackboneSettings(device="cpu", model=str(path), dense=True), torch.device("cpu")
    model = load_model(settings, cpu)
    assert (model.thresholds, model.classes, model.compute_input_size(480, 640)) == (
        thresholds,
        ("car",),
        (64, 96),
    )
    assert model.hash == load_model(replace(settings, model=directory), cpu).hash
    with pytest.raises(InputError, match=r"front, its height differs by 1\.00 m\..*allow_other_rig"):
        BackboneStage(settings, ["front"]).prepare_cameras([make_camera(position=(0, 0, 1.5))])
    BackboneStage(replace(settings, allow_other_rig=True), ["front"]).prepare_cameras(
        [make_camera(position=(0, 0, 1.5))]
    )


@pytest.mark.parametrize(
    ("camera", "expected_message"),
    [
        (
            make_camera(
                "renamed", (-1.05, 0.02, 2.46), yaw=181, intrinsics=INTRINSICS.match_image_size(320, 240)
            ),
            None,
        ),
        (make_camera(position=(0, 0, 1.5), ground_z=-1.0), None),
        (make_camera(pitch=30), "rotated by 15°"),
        (make_camera(roll=180), "rotated by 180°"),
        (make_camera(position=(2, 0, 2.5)), "2.00 m away"),
        (make_camera(intrinsics=replace(INTRINSICS, fx=300.0, fy=300.0)), "field of view"),
    ],
)
def test_camera_is_rejected_only_outside_the_rig_tolerance(camera, expected_message):
    if expected_message is None:
        assert RIG.validate_camera(camera) is None
    else:
        with pytest.raises(InputError, match=expected_message):
            RIG.validate_camera(camera)


def write_model_with_metadata(path, **changes):
    with safe_open(VERSION_1, "pt") as file:
        save_file(load_file(VERSION_1), path, file.metadata() | changes)


@pytest.mark.parametrize(
    ("write_invalid_file", "expected_message"),
    [
        (lambda path, content: path.write_bytes(content[:-3]), "corrupt"),
        (lambda path, content: path.write_bytes(content[:-1] + b"\x01"), "checksum"),
        (lambda path, content: path.write_bytes(content.replace(b"0.25", b"0.95")), "checksum"),
        (lambda path, _: path.write_bytes(b""), "corrupt"),
        (lambda path, _: torch.save({}, path), "import-checkpoint"),
        (lambda path, _: write_model_with_metadata(path, version="2"), "newer"),
        (lambda path, _: write_model_with_metadata(path, architecture="other"), "newer"),
        (lambda path, _: write_model_with_metadata(path, description="[]"), "corrupt"),
        (lambda path, _: write_model_with_metadata(path, format="pt"), "give its directory"),
        (lambda path, _: None, "does not exist"),
    ],
)
def test_corrupt_newer_or_unrecognised_file_is_rejected(tmp_path, write_invalid_file, expected_message):
    path = tmp_path / "model.safetensors"
    write_invalid_file(path, VERSION_1.read_bytes())
    with pytest.raises(InputError, match=expected_message):
        read_model(str(path))


def test_write_is_atomic_and_replaces_a_model_file_only_with_overwrite(tmp_path, monkeypatch):
    model, path = ModelFile.read(VERSION_1), tmp_path / "model"
    path.write_bytes(b"a recording")
    with pytest.raises(InputError, match="not a model file, so it is never replaced"):
        model.write(path, overwrite=True)
    assert path.read_bytes() == b"a recording"
    path.unlink()
    replace(model, notes={"existing": True}).write(path)
    existing_content = path.read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        model.write(path)

    def raise_disk_full(temporary_path, _):
        temporary_path.touch()
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            model.write(path, overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], existing_content)
    model.write(path, overwrite=True)
    assert (ModelFile.read(path).hash, ModelFile.read(path).notes) == (model.hash, model.notes)
