from dataclasses import replace

import pytest
import torch

from bev_fusion.decoders.lift_splat.views import build_model_grid
from delta_perception.settings import BackboneSettings
from delta_tools.fitting.model_config import build_model_config, load_backbone_weights
from delta_tools.fitting.run import fit_samples
from delta_tools.fitting.samples import TrainingSamples, create_rectifiers
from delta_tools.fitting.surfaces import SurfaceLabeller
from test.delta_tools.fitting.rigs import CELL_SIZE_M, TINY_RIG, get_backbone_source
from test.support.simulated_rig import AREA

STEPS = 400


def fit_simulated_rig(device):
    """Fit a model to the simulation's depth and labels, with boxes and cylinders as one class."""
    settings = BackboneSettings()
    config = build_model_config(TINY_RIG.cameras, settings, AREA, CELL_SIZE_M, has_ranges=True)
    rectifiers = create_rectifiers(TINY_RIG.cameras, config, device)
    labeller = SurfaceLabeller(
        [rectifier.camera for rectifier in rectifiers], build_model_grid(config), settings
    )
    training_samples, held_out_samples = (
        TrainingSamples(rectifiers, config, count, has_ranges=True) for count in (100, 45)
    )
    for samples, frame_indices in ((training_samples, range(0, 600, 6)), (held_out_samples, range(620, 665))):
        for frame_index in frame_indices:
            frames = list(TINY_RIG.render_frame_set(frame_index, with_depth=True).frames.values())
            labels = [replace(label, label="crate") for label in TINY_RIG.get_labels(frame_index)]
            samples.add_sample(frames, labels, labeller(frames, None))
    return fit_samples(
        training_samples,
        held_out_samples,
        TINY_RIG.cameras,
        config,
        load_backbone_weights(get_backbone_source()),
        STEPS,
    )


@pytest.fixture(scope="session")
def fit_result():
    """The model file and its FitReport. Trained once, on a GPU if one is available."""
    return fit_simulated_rig(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))


@pytest.fixture(scope="session")
def model_path(fit_result, tmp_path_factory):
    path = tmp_path_factory.mktemp("fitted") / "model.safetensors"
    fit_result[0].write(path)
    return str(path)
