"""The released Python API: import paths, parameter names, attributes and environment variables."""

import inspect
import json
import pkgutil
import sys

import pytest
import torch

import delta_perception
from bev_fusion.pooling import IncrementalPool, ScatterMap, VoxelGrid, map_from_cameras, pool
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import load_rig
from delta_perception.engine import Joint
from delta_perception.errors import InputError
from delta_perception.settings import BackboneSettings
from test.released.parameters import BACKBONE_SETTINGS, FUSION_SETTINGS
from test.released.support import RIG_PATH, assert_contains, run_process

# The leading positional parameters, then the keyword parameters. "_" is a parameter whose name is not shown.
SIGNATURES = {
    "delta_perception:convert": ("module example threshold", ""),
    "delta_perception:tune": ("network _ budget", "task error"),
    "delta_perception:Thresholds.to_json": ("self", ""),
    "delta_perception:Thresholds.from_json": ("_", ""),
    "delta_perception:DeltaNetwork.__call__": ("self", "copy"),
    "delta_perception:DeltaNetwork.reset": ("self cameras", ""),
    "delta_perception.engine:Joint": ("networks work", ""),
    "delta_perception.runtime:set_up_runtime": ("", ""),
    "delta_perception.cameras:load_rig": ("_", ""),
    "delta_perception.cameras:Frame": ("camera stamp_ns _ _", ""),
    "delta_perception.cameras:FrameSet": ("stamp_ns frames", ""),
    "delta_perception.features:CameraFeatures": ("", ""),
    "delta_perception.features:Frustum": ("", ""),
    "delta_perception.backbone_stage:BackboneStage": ("_ _", ""),
    "delta_perception.backbone_stage:BackboneStage.process": ("self _", ""),
    "delta_perception.backbone_stage:BackboneStage.scale_thresholds": ("self _", ""),
    "bev_fusion.fusion_stage:FusionStage": ("_", ""),
    "bev_fusion.fusion_stage:FusionStage.process": ("self _", ""),
    "bev_fusion.fusion_stage:FusionStage.scale_thresholds": ("self _", ""),
    "bev_fusion.result:FusionResult": (
        "",
        "detections detection_grid detection_map occupancy left_out coverage voxels",
    ),
    "bev_fusion:bev_pool": (
        "depth feat ranks_depth ranks_feat ranks_bev bev_feat_shape interval_starts interval_lengths",
        "",
    ),
    "bev_fusion.pooling:bev_pool": ("depth feat", ""),
    "bev_fusion.pooling:VoxelGrid": ("corner_m cell_size_m cell_counts", ""),
    "bev_fusion.pooling:map_from_cameras": ("cameras _ depths grid", "rounding depth_along"),
    "bev_fusion.pooling:map_from_rays": ("rays ground_from_camera depths grid", "rounding"),
    "bev_fusion.pooling:map_from_points": ("points grid", "rounding"),
    "bev_fusion.pooling:ScatterMap": (
        "ranks_depth ranks_feat ranks_bev interval_starts interval_lengths",
        "depth_shape bev_shape",
    ),
    "bev_fusion.pooling:ScatterMap.to": ("self device", ""),
    "bev_fusion.pooling:pool": ("scatter_map depth feat", "depth_scale feat_scale kernel"),
    "bev_fusion.pooling:pool_pixels": ("scatter_map pixels depth feat", ""),
    "bev_fusion.pooling:IncrementalPool": ("scatter_map", ""),
    "bev_fusion.pooling:IncrementalPool.__call__": ("self depth feat _", "copy"),
    "bev_fusion.pooling:IncrementalPool.reset": ("self", ""),
}


@pytest.mark.parametrize("qualified_name", SIGNATURES)
def test_callable_has_released_parameters(qualified_name):
    positional_names, keyword_names = (names.split() for names in SIGNATURES[qualified_name])
    signature = inspect.signature(pkgutil.resolve_name(qualified_name))
    signature.bind_partial(*positional_names, **dict.fromkeys(keyword_names))
    for expected_name, actual_name in zip(positional_names, signature.parameters, strict=False):
        assert expected_name in ("_", actual_name)
    assert set(keyword_names) <= signature.parameters.keys()


@pytest.mark.parametrize(
    ("settings_class", "defaults"), [(BackboneSettings, BACKBONE_SETTINGS), (FusionSettings, FUSION_SETTINGS)]
)
def test_settings_have_released_defaults(settings_class, defaults):
    settings = settings_class()
    assert json.loads(json.dumps({name: getattr(settings, name) for name in defaults})) == defaults
    assert settings_class(**defaults) == settings


def test_thresholds_json_has_released_keys():
    content = {"input": 0.25, "layers": {"stem": 0.5}, "dilation": 3, "refresh_frames": 8}
    thresholds = delta_perception.Thresholds.from_json(json.dumps(content))
    assert content.items() <= json.loads(thresholds.to_json()).items()


def test_engine_has_released_attributes():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 3)).eval()
    clip = list(torch.rand(9, 1, 3, 24, 32))
    network = delta_perception.convert(module, clip[0], threshold=0.1)
    assert Joint([network], lambda: network(clip[0], copy=False))().shape == (1, 2, 20, 28)
    assert_contains(dir(network), "input thresholds threshold_scale plan")
    assert_contains(dir(network.last_frame), "work_share dense moving_share")
    assert network.changed_input().shape == (1, 24, 32)
    assert network.changed_outputs()[0].shape == (1, 20, 28)
    with pytest.raises(InputError):
        network(torch.rand(1, 3, 8, 8))

    tuning = delta_perception.tune(network, clip, budget=0.05)
    assert tuning.curve
    network.thresholds, network.threshold_scale = tuning.thresholds, 0.5


@pytest.mark.parametrize("options", [{"rounding": "floor"}, {"rounding": "truncate"}, {"depth_along": "ray"}])
def test_pooling_accepts_released_option_values(options):
    cameras = load_rig(RIG_PATH).calibrated()[:2]
    grid = VoxelGrid(corner_m=(-4, -4, -1), cell_size_m=(0.5, 0.5, 4), cell_counts=(16, 16, 1))
    scatter_map = map_from_cameras(cameras, (6, 8), torch.arange(1.0, 9), grid, **options).to("cpu")
    assert isinstance(scatter_map, ScatterMap)
    assert len(scatter_map.arrays) == 5

    depth, feat = torch.ones(1, 2, 8, 6, 8), torch.ones(1, 2, 6, 8, 4)
    bev, changed_cells = IncrementalPool(scatter_map)(depth, feat, torch.ones(2, 6, 8, dtype=torch.bool))
    assert (bev.shape, changed_cells.shape) == ((1, 1, 16, 16, 4), (1, 1, 16, 16))
    for kernel in ("auto", "resident", "streaming", "general"):
        assert torch.equal(pool(scatter_map, depth, feat, kernel=kernel), bev)


def test_pooling_operator_is_registered():
    assert hasattr(torch.ops.bev_fusion, "bev_pool")


@pytest.mark.parametrize(
    ("environment", "expected_spin_count"),
    [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "None")],
)
def test_runtime_reads_openmp_variables(monkeypatch, environment, expected_spin_count):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    program = "import os, delta_perception.runtime as runtime; runtime.set_up_runtime()"
    output = run_process([sys.executable, "-c", f"{program}; print(os.getenv('GOMP_SPINCOUNT'))"])
    assert output.strip() == expected_spin_count
