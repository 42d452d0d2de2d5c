"""A toy model family, as a worked example: an encoder, a decoder and one line in each registry."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bev_fusion.decoders import registry as decoder_registry
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.registry import DECODERS, bind_model_file
from bev_fusion.grid import OCCUPIED, Grid
from bev_fusion.pipeline import PerceptionPipeline
from bev_fusion.result import Detection
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Frame, FrameSet
from delta_perception.cameras.rectification import Rectifier
from delta_perception.errors import InputError
from delta_perception.features import DenseLayer, Frustum
from delta_perception.models import registry as model_registry
from delta_perception.models.model_file import ModelFile
from delta_perception.models.registry import MODEL_FAMILIES, ModelFamily
from delta_perception.settings import BackboneSettings
from delta_tools.tuning.registry import TUNING_SETUPS, prepare_tuning
from test.support.scenes import make_camera

INPUT_SIZE = 32, 48
GRID = Grid(0, -2, 0.5, 8, 8)


class ToyModel:
    """Would be in delta_perception/models/toy/."""

    classes, rig, warnings = ("lamp",), None, ()

    def __init__(self, file, settings, device):
        self.hash, self._gain, self._device = file.hash, file.weights["gain"].item(), device

    def create_preprocessor(self, camera):
        return Rectifier(camera, *INPUT_SIZE, self._device)

    def create_encoder(self, camera_count, height, width):
        frames = torch.zeros(camera_count, height, width, 3, dtype=torch.uint8, device=self._device)
        return ToyEncoder(frames, self._gain)


class ToyEncoder:
    """Encodes each image as one pixel, whose context is the mean brightness."""

    work_share = 1.0

    def __init__(self, frames, gain):
        self.frames, self._gain = frames, gain

    def set_cameras(self, cameras, valid_mask): ...

    def scale_thresholds(self, scale): ...

    def reset(self, cameras=None): ...

    def get_changed_input(self):
        return torch.ones_like(self.frames[..., 0], dtype=torch.bool)

    def __call__(self):
        frustum = Frustum("pinhole", 1, 1, 1, 0, 1, 0, 1, 2, 1)
        contexts = self._gain * self.frames.float().mean((1, 2, 3)).view(-1, 1, 1, 1) / 255
        return [DenseLayer("toy", frustum, torch.ones_like(context), context, None) for context in contexts]


class ToyDecoder:
    """Would be in bev_fusion/decoders/toy/. Reports one lamp for each camera, scored by brightness."""

    def __init__(self, file, settings, device):
        self._model_hash = file.hash

    def validate_features(self, features):
        if features.model_hash != self._model_hash:
            raise InputError(f"model_hash is {features.model_hash}, expected {self._model_hash}.")
        return features.model_layer.context.item()

    def configure_geometry(self, geometries): ...

    def scale_thresholds(self, scale): ...

    def reset(self): ...

    def __call__(self, scores, classes):
        lamps = [Detection("lamp", 2.25, 0.25, 0.5, 0.2, 0.2, 1, 0, score) for score in scores.values()]
        coverage = np.full(GRID.shape, len(scores), np.uint8)
        return HeadOutput(GRID, lamps, np.zeros((1, *GRID.shape), np.uint8), coverage)


@pytest.fixture
def toy_settings(tmp_path):
    path = tmp_path / "toy.safetensors"
    ModelFile("toy", {}, {"gain": torch.tensor([0.5])}).write(path)
    return {"model": str(path), "device": "cpu"}


@pytest.fixture
def toy_family(monkeypatch):
    monkeypatch.setattr(
        model_registry, "MODEL_FAMILIES", [*MODEL_FAMILIES, ModelFamily("toy", "toy", ToyModel)]
    )
    monkeypatch.setitem(DECODERS, "toy", bind_model_file(ToyDecoder))


@pytest.mark.usefixtures("toy_family")
def test_a_registered_family_runs_through_the_pipeline(toy_settings):
    camera = make_camera()
    pipeline = PerceptionPipeline(
        BackboneSettings(**toy_settings), FusionSettings(**toy_settings), [camera.name]
    )
    pixels = np.random.default_rng(0).integers(
        0, 256, (camera.intrinsics.height, camera.intrinsics.width, 3), np.uint8
    )
    output = pipeline.process(FrameSet(1, {camera.name: Frame(camera, 1, pixels, "rgb8")}))
    [lamp] = output.result.detections
    assert (lamp.label, lamp.score) == ("lamp", pytest.approx(0.25, abs=0.02))
    assert np.argwhere(output.result.occupancy == OCCUPIED).tolist() == [[4, 4]]
    assert output.backbone.work_share == 1


@pytest.mark.usefixtures("toy_family")
def test_tuning_rejects_a_family_without_an_adapter(toy_settings):
    with pytest.raises(InputError, match="'toy', which cannot be tuned"):
        prepare_tuning(BackboneSettings(**toy_settings), [make_camera()], torch.device("cpu"))


def test_an_unregistered_family_is_rejected(toy_settings):
    with pytest.raises(InputError, match=r"architecture 'toy'.*supports detr, lift_splat"):
        PerceptionPipeline(BackboneSettings(**toy_settings), FusionSettings(**toy_settings), ["front"])


def test_each_family_has_a_decoder_and_a_directory_in_both_packages():
    names = {family.name for family in MODEL_FAMILIES}
    assert set(DECODERS) == names
    assert set(TUNING_SETUPS) <= names
    for registry in (model_registry, decoder_registry):
        assert {path.parent.name for path in Path(registry.__file__).parent.glob("*/__init__.py")} == names
