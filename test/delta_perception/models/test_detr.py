import json

import pytest
import torch

from delta_perception.errors import InputError
from delta_perception.models.detection2d.detr import load_detr
from delta_perception.models.hub import resolve_model_files
from test.support.tiny_model import get_model_source, write_tiny_model

CPU = torch.device("cpu")


def test_output_matches_transformers_reference(device):
    transformers = pytest.importorskip("transformers")
    config_path, _ = resolve_model_files(get_model_source())
    config = json.loads(config_path.read_text())
    # The reference's backbone needs timm, so a stub returns the features of `detr.backbone`.
    backbone_config = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    reference = (
        transformers.DetrForObjectDetection.from_pretrained(
            config_path.parent,
            config=transformers.DetrConfig(backbone_config=backbone_config, id2label=config["id2label"]),
        )
        .float()
        .eval()
    )
    low_resolution = torch.rand(2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
    frames = (torch.nn.functional.interpolate(low_resolution, (96, 160)) * 255).byte().permute(0, 2, 3, 1)
    detr = load_detr(get_model_source(), device)
    features = detr.backbone(frames.to(device))
    probabilities, boxes = detr.transformer(features, detr.transformer.build_positional_weights(3, 5))

    backbone_output = features.float().cpu(), torch.ones(2, 3, 5, dtype=torch.bool)
    reference.model.backbone.forward = lambda *_, **__: [backbone_output]
    with torch.no_grad():
        expected = reference(torch.zeros(2, 3, 96, 160))
    tolerance = {"atol": 2e-4 if device == CPU else 5e-2, "rtol": 0}
    torch.testing.assert_close(boxes.cpu(), expected.pred_boxes, **tolerance)
    torch.testing.assert_close(probabilities.cpu(), expected.logits.softmax(-1)[..., :-1], **tolerance)


def test_cached_model_resolves_without_network(monkeypatch):
    paths = resolve_model_files(get_model_source())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert resolve_model_files(get_model_source()) == paths


def test_unavailable_model_error_names_the_model_and_the_fix(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"nobody/nothing .*into a directory"):
        load_detr("nobody/nothing", CPU)
    with pytest.raises(InputError, match="neither a directory"):
        load_detr(str(tmp_path / "missing"), CPU)
    with pytest.raises(InputError, match=r"has no config\.json"):
        load_detr(str(tmp_path), CPU)


@pytest.mark.parametrize(
    ("file_name", "corrupt", "expected_message"),
    [
        ("model.safetensors", lambda data: data[:5000], "cannot be read"),
        ("config.json", lambda data: data[:50], "not a DETR configuration"),
        ("config.json", lambda data: data.replace(b'"detr"', b'"yolos"'), "model_type = 'yolos'"),
        (
            "config.json",
            lambda data: data.replace(b'"encoder_layers": 1', b'"encoder_layers": 2'),
            "encoder_layers.1",
        ),
    ],
)
def test_corrupt_or_unsupported_model_is_rejected(tmp_path, file_name, corrupt, expected_message):
    path = write_tiny_model(tmp_path) / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=expected_message):
        load_detr(str(tmp_path), CPU)
