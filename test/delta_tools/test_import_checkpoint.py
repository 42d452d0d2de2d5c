"""`import-checkpoint`, with the published models' channel counts reduced for speed."""

import os
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from delta_perception.errors import InputError
from delta_perception.models.model_file import ModelFile
from delta_tools.checkpoints.importing import convert_checkpoint
from delta_tools.checkpoints.published import MODEL_CONFIGS
from delta_tools.cli import app
from test.support.bags import BagBuilder
from test.support.lift_splat_models import generate_checkpoint

REDUCED_CHANNELS = {"trunk_width": 2, "neck_channels": 8, "bev_channels": (8, 8, 8), "bev_output_channels": 8}
BIAS_KEY = "img_neck.fpn_convs.0.conv.bias"


@pytest.fixture(autouse=True)
def reduced_model_configs(monkeypatch):
    for name, config in MODEL_CONFIGS.items():
        monkeypatch.setitem(
            MODEL_CONFIGS, name, replace(config, trunk_blocks=(1, 1, 1, 1), **REDUCED_CHANNELS)
        )


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def make_training_checkpoint(weights):
    meta = {"epoch": 24, "CLASSES": ("car",), "hook_msgs": {"best_score": np.float64(0.3), "ap": np.ones(2)}}
    optimizer = {
        "state": {0: {"step": 7, "exp_avg": torch.zeros(3)}},
        "param_groups": [{"betas": (0.9, 0.99)}],
    }
    counters = {"img_backbone.bn1.num_batches_tracked": torch.tensor(9)}
    return {"meta": meta, "state_dict": OrderedDict(weights | counters), "optimizer": optimizer}


SAVE_FUNCTIONS = {
    "training.pth": lambda weights, path: torch.save(make_training_checkpoint(weights), path),
    "ema.pth": lambda weights, path: torch.save({"epoch": 23, "state_dict": weights, "updates": 9}, path),
    "hook.pth": lambda weights, path: torch.save(weights | {"ema_module_a_weight": torch.ones(1)}, path),
    "parallel.pth": lambda weights, path: torch.save(
        {f"module.{key}": weights[key] for key in weights}, path
    ),
    "converted.safetensors": save_file,
}


@pytest.mark.parametrize("file_name", SAVE_FUNCTIONS)
def test_all_checkpoint_formats_give_same_model(tmp_path, file_name):
    weights = generate_checkpoint("BEVDet-R50")
    SAVE_FUNCTIONS[file_name](weights, tmp_path / file_name)
    assert "BEVDet-R50" in run_command("import-checkpoint", tmp_path / file_name, "--out", tmp_path / "model")
    assert ModelFile.read(tmp_path / "model").hash == convert_checkpoint(weights, "").hash


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_imported_model_replays_on_other_rig_only_with_allow_other_rig(tmp_path, name):
    torch.save(generate_checkpoint(name), tmp_path / "in.pth")
    assert name in run_command("import-checkpoint", tmp_path / "in.pth", "--out", tmp_path / "model")
    with pytest.raises(InputError, match="--overwrite"):
        run_command("import-checkpoint", tmp_path / "in.pth", "--out", tmp_path / "model")
    bag = BagBuilder(1).add_camera("a").save(tmp_path / "bag")
    replay_arguments = [
        "replay",
        bag,
        "--model",
        tmp_path / "model",
        "--out",
        tmp_path / "out",
        "--dense",
        "--no-preview",
    ]
    with pytest.raises(InputError, match=r"Camera a .*CAM_FRONT.*--allow-other-rig"):
        run_command(*replay_arguments)
    assert "1 frame sets" in run_command(*replay_arguments, "--allow-other-rig")


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda weights: weights.pop(BIAS_KEY), f"nearest to FlashOcc-R50. Missing keys: {BIAS_KEY}\\."),
        (
            lambda weights: weights.update({"pre_process_net.a": torch.ones(1)}),
            "Unexpected keys: pre_process",
        ),
        (lambda weights: weights.update({BIAS_KEY: torch.ones(3)}), rf"{BIAS_KEY} is \(3,\), not \(8,\)"),
        (lambda weights: weights[BIAS_KEY].fill_(np.nan), f"invalid values: {BIAS_KEY}"),
        (lambda weights: weights.clear(), "holds no weights"),
    ],
)
def test_invalid_checkpoint_is_rejected_with_key_names(tmp_path, corrupt, cause):
    weights = generate_checkpoint("FlashOcc-R50")
    corrupt(weights)
    torch.save({"state_dict": weights}, tmp_path / "in.pth")
    with pytest.raises(InputError, match=cause):
        run_command("import-checkpoint", tmp_path / "in.pth", "--out", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-99], lambda _: b"", lambda _: b"<html>Quota exceeded"]
)
def test_corrupt_download_is_rejected(tmp_path, corrupt):
    path = tmp_path / "in.pth"
    torch.save({BIAS_KEY: torch.ones(99)}, path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="is corrupt"):
        run_command("import-checkpoint", path, "--out", tmp_path / "model")


def test_legacy_format_is_rejected_with_resave_hint(tmp_path):
    torch.save({BIAS_KEY: torch.ones(9)}, tmp_path / "in.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before 1\.6.*save only its weights"):
        run_command("import-checkpoint", tmp_path / "in.pth", "--out", tmp_path / "model")


def test_pickled_code_is_not_executed(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(
        {"meta": MkdirOnUnpickle(), "state_dict": generate_checkpoint("BEVDet-R50")}, tmp_path / "in.pth"
    )
    with pytest.raises(InputError, match=r"mkdir.*would run code"):
        run_command("import-checkpoint", tmp_path / "in.pth", "--out", tmp_path / "model")
    assert not (tmp_path / "made").exists()


def test_zeroed_weight_bytes_fail_crc_check(tmp_path):
    path, weights = tmp_path / "in.pth", generate_checkpoint("BEVDet-R50")
    torch.save(weights, path)
    values = weights[BIAS_KEY].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(values, bytes(len(values))))
    with pytest.raises(InputError, match=r"in\.pth is corrupt"):
        run_command("import-checkpoint", path, "--out", tmp_path / "model")


def test_model_file_is_rejected_as_already_imported(tmp_path):
    convert_checkpoint(generate_checkpoint("BEVDet-R50"), "").write(tmp_path / "done")
    with pytest.raises(InputError, match=r"a model file already.*--model"):
        run_command("import-checkpoint", tmp_path / "done", "--out", tmp_path / "model")
