import pytest
import torch
from torch import nn

from bev_fusion.decoders.distilled.network import DistilledBevNetwork
from bev_fusion.decoders.lift_splat.bev_network import BevNetwork
from delta_perception.engine import convert, convert_cached_module
from delta_perception.engine.tracing import graph_cache
from delta_perception.models.lift_splat.image_network import ImageNetwork
from delta_perception.models.resnet import ResNet50
from test.delta_perception.engine.support import FunctionModule, assert_outputs_close, randomise_weights
from test.support.lift_splat_models import TINY_BOXES, TINY_VOXELS

FRAMES = torch.randint(256, (2, 64, 96, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
POOLED = torch.randn(1, 40, 48, 8, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
NETWORKS = {
    "default": (lambda: ResNet50(8, (1, 1, 1, 1)), FRAMES),
    "image": (lambda: ImageNetwork(TINY_BOXES), FRAMES),
    "boxes": (lambda: BevNetwork(TINY_BOXES), POOLED),
    "voxels": (lambda: BevNetwork(TINY_VOXELS), POOLED),
    "fitted": (lambda: DistilledBevNetwork(TINY_BOXES), POOLED),
}


@pytest.fixture(autouse=True)
def traced_modules(monkeypatch, tmp_path):
    """The list of modules that were traced, starting from an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    traced, trace = [], graph_cache.trace_module
    monkeypatch.setattr(
        graph_cache, "trace_module", lambda *arguments: traced.append(arguments[0]) or trace(*arguments)
    )
    return traced


def make_small_module(seed=0, **options):
    return randomise_weights(nn.Sequential(nn.Conv2d(8, 4, 3, **options), nn.ReLU()), seed)


def assert_converts(module, example=POOLED):
    assert_outputs_close(convert_cached_module(module, example)(example), module(example), example.device)


@pytest.mark.parametrize("name", NETWORKS)
def test_cached_trace_gives_identical_plan_and_output_with_other_weights(name, device, traced_modules):
    make_module, example = NETWORKS[name]
    first, second = (randomise_weights(make_module(), seed).to(device) for seed in (0, 1))
    example = example.to(device)
    convert_cached_module(first, example)
    restored, traced = convert_cached_module(second, example), convert(second, example)
    assert traced_modules == [first]
    assert str(restored.plan) == str(traced.plan)
    for frame in (example, example.flip(2)):
        actual, expected = restored(frame), traced(frame)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_changed_shape_attribute_or_source_invalidates_cache(traced_modules, monkeypatch):
    assert_converts(make_small_module())
    assert_converts(make_small_module(), POOLED[:, :, :20])
    assert_converts(make_small_module(stride=2))
    monkeypatch.setattr(graph_cache, "_hash_package_source", lambda _: "edited")
    assert_converts(make_small_module())
    assert len(traced_modules) == 4


def test_constant_derived_from_weights_is_not_cached():
    def convolve_with_doubled_weight(parts, image):
        return torch.conv2d(image, 2 * parts.layers[0].weight)

    for seed in (0, 1):
        assert_converts(FunctionModule(convolve_with_doubled_weight, layers=make_small_module(seed)))


@pytest.mark.parametrize("truncated_size", [0, 100])
def test_truncated_cache_file_is_regenerated(traced_modules, tmp_path, truncated_size):
    assert_converts(make_small_module())
    [path] = tmp_path.rglob("*.pickle")
    path.write_bytes(path.read_bytes()[:truncated_size])
    assert_converts(make_small_module())
    assert_converts(make_small_module())
    assert len(traced_modules) == 2


def test_conversion_succeeds_with_unwritable_cache(tmp_path):
    (tmp_path / "cache").touch()
    assert_converts(make_small_module())
