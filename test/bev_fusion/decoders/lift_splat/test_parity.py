"""Compares the imported models with the outputs of the authors' reference code, starting from the JPEGs."""

from ast import literal_eval

import cv2
import numpy as np
import pytest
import torch

from bev_fusion.decoders.lift_splat.boxes import BoxPostprocessor
from bev_fusion.decoders.lift_splat.decoder import LiftSplatDecoder
from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneStage
from delta_perception.cameras import Frame, FrameSet, load_rig
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.resnet import NormalizeFrames
from delta_perception.settings import BackboneSettings
from delta_tools.checkpoints.importing import BATCH_COUNTER_KEY, convert_checkpoint, get_checkpoint_shapes
from delta_tools.checkpoints.published import MODEL_CONFIGS
from test.support.lift_splat_models import generate_checkpoint

HEAD_CHANNELS = {"heatmap": 10, "reg": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2}


def get_reference_path(data_directory, name, suffix):
    return data_directory / "checkpoint_parity" / (name.lower().replace("-", "_") + suffix)


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_checkpoint_keys_and_shapes_match_the_reference(data_directory, name):
    lines = get_reference_path(data_directory, name, "_keys.txt").read_text().splitlines()
    expected = {key: literal_eval(shape) for key, shape in (line.split(" ", 1) for line in lines)}
    assert get_checkpoint_shapes(MODEL_CONFIGS[name]) == {
        key: shape for key, shape in expected.items() if BATCH_COUNTER_KEY not in key
    }


def run_model(directory, file, path, device):
    """Return the arrays under the reference's names and axes, the output, the decoder and the visibility."""
    config, cameras = ModelConfig.from_model_file(file), load_rig(directory / "calibration.json").calibrated()
    frames = {
        camera.name: Frame(camera, 1, cv2.imread(str(directory / f"{camera.name}.jpg")), "bgr8")
        for camera in cameras
    }
    backbone = BackboneStage(BackboneSettings(device=str(device), model=str(path)), list(frames))
    features = backbone.process(FrameSet(1, frames))
    decoder = LiftSplatDecoder(file, FusionSettings(min_score=0.1), backbone.device)
    decoder.configure_geometry(
        {
            camera_features.camera.name: (camera_features.camera, camera_features.model_layer.frustum)
            for camera_features in features
        }
    )
    head_output = decoder(
        {
            camera_features.camera.name: decoder.validate_features(camera_features)
            for camera_features in features
        },
        config.classes,
    )
    output = decoder.network()
    images = torch.tensor(np.stack([backbone.get_camera_view(name).pixels for name in frames]))
    arrays = {
        "input": NormalizeFrames(config.mean, config.deviation)(images).flip(1),
        "depth": torch.stack([camera_features.model_layer.depth for camera_features in features]),
        "context": torch.stack([camera_features.model_layer.context for camera_features in features]).permute(
            0, 3, 1, 2
        ),
        "bev": decoder.network.input[0],
    }
    if config.head == "boxes":
        arrays |= dict(zip(HEAD_CHANNELS, output[0].split(list(HEAD_CHANNELS.values())), strict=True))
    else:
        arrays["logits"] = output[0].unflatten(0, (16, 18)).transpose(2, 3)
    visibility = GridVisibility(
        config, [camera_features.camera for camera_features in features], backbone.device
    )
    return (
        {key: tensor.float().cpu().numpy() for key, tensor in arrays.items()},
        head_output,
        decoder,
        visibility,
    )


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_every_array_matches_the_reference(data_directory, tmp_path, device, name):
    reference = np.load(get_reference_path(data_directory, name, ".npz"))
    file = convert_checkpoint(generate_checkpoint(name), name)
    file.write(tmp_path / "model")
    with torch.no_grad():
        arrays, head_output, decoder, visibility = run_model(
            data_directory / "nuscenes", file, tmp_path / "model", device
        )
    errors = {}
    for key, actual in arrays.items():
        stride, expected = int(reference.get(f"{key}_stride", 1)), reference[key].astype(float)
        expected = expected.transpose(2, 3, 0, 1) if key == "logits" else expected
        errors[key] = np.linalg.norm(actual[..., ::stride, ::stride] - expected) / np.linalg.norm(expected)
    print(name, device, {key: f"{error:.1e}" for key, error in errors.items()})
    assert max(errors.values()) < (1e-3 if device.type == "cpu" else 2e-2), errors

    points = decoder.scatter_map.ranks_bev.bincount(minlength=head_output.coverage.size).cpu().numpy()
    assert (points.sum(), np.count_nonzero(points)) == (reference["num_points"], reference["num_intervals"])
    assert np.count_nonzero(points != reference["points_per_cell"].ravel()) <= 8
    if head_output.voxels:
        is_covered = head_output.coverage > 0
        assert is_covered.mean() > 0.9
        assert (head_output.voxels.labels == reference["argmax"].T)[:, is_covered].mean() > 0.995
    else:
        check_boxes(reference, head_output, decoder, visibility, 1e-3 if device.type == "cpu" else 2e-2)


def check_boxes(reference, head_output, decoder, visibility, tolerance):
    config = ModelConfig(
        **vars(decoder.config) | {"head_settings": decoder.config.head_settings | {"max_overlap": 2.0}}
    )
    unsuppressed, _ = BoxPostprocessor(config, visibility, FusionSettings(min_score=0.1)).decode_boxes(
        decoder.network()
    )
    expected = np.column_stack([reference["boxes"][:, :7], reference["scores"], reference["labels"]])
    nearest = abs(expected[:, None, :2] - unsuppressed[:, :2]).sum(2).argmin(1)
    np.testing.assert_allclose(unsuppressed[nearest], expected, atol=2 * tolerance, rtol=tolerance)
    assert 0 < len(head_output.objects) < len(unsuppressed) == 500
