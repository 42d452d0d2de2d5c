from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bev_fusion import bev_pool
from bev_fusion.pooling import pool
from delta_perception.errors import InputError
from test.bev_fusion.pooling.maps import (
    MAP_FACTORIES,
    assert_matches_reference,
    compute_reference_pool,
    make_bare_arguments,
    make_camera_map,
    make_random_inputs,
    make_random_map,
)


def compute_output_and_gradients(function, depth, feat):
    """Return the output of `function` and the gradients of both inputs, for a fixed output gradient."""
    depth, feat = depth.detach().requires_grad_(), feat.detach().requires_grad_()
    out = function(depth, feat)
    # Multiples of 1/8 are exact in every dtype.
    out_gradient = (torch.arange(out.numel(), device=out.device) * 7 % 17 - 8).view(out.shape) / 8
    return out.detach(), *torch.autograd.grad(out, (depth, feat), out_gradient.to(out.dtype))


def bind_planned_pool(scatter_map):
    return lambda depth, feat: pool(scatter_map, depth, feat).permute(0, 4, 1, 2, 3)


def bind_bare_pool(scatter_map, channels=80):
    arguments = make_bare_arguments(scatter_map, channels)
    return lambda depth, feat: bev_pool(depth, feat, *arguments)


def test_gradcheck_passes_in_float64():
    scatter_map = make_random_map(40, cell_count=4, depth_shape=(2, 1, 3, 2, 2), bev_shape=(2, 1, 2, 2))
    inputs = [tensor.requires_grad_() for tensor in make_random_inputs(scatter_map, 3, torch.float64)]
    assert torch.autograd.gradcheck(bind_bare_pool(scatter_map, 3), inputs)
    assert torch.autograd.gradcheck(lambda *pair: pool(scatter_map, *pair, feat_scale=0.3), inputs)


@pytest.mark.parametrize(
    ("dtype", "channels"),
    [
        (torch.float32, 13),
        (torch.float32, 80),
        (torch.float16, 81),
        (torch.float16, 256),
        (torch.bfloat16, 80),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["empty", "random", "mixed", "cameras"])
def test_gradients_match_cpu_float64_reference(device, name, dtype, channels):
    cpu_map = MAP_FACTORIES[name]()
    scatter_map = cpu_map.to(device)
    depth, feat = make_random_inputs(scatter_map, channels, dtype)
    references = compute_output_and_gradients(
        bind_planned_pool(cpu_map), depth.cpu().double(), feat.cpu().double()
    )
    for function in (bind_planned_pool(scatter_map), bind_bare_pool(scatter_map, channels)):
        results = compute_output_and_gradients(function, depth, feat)
        for result, expected in zip(results, references, strict=True):
            assert_matches_reference(result, expected)
        assert all(map(torch.equal, results, compute_output_and_gradients(function, depth, feat)))


def test_operator_passes_opcheck(device):
    scatter_map = make_random_map(100).to(device)
    depth, feat = (tensor.requires_grad_() for tensor in make_random_inputs(scatter_map, 13))
    arguments = (depth, feat, *scatter_map.arrays, scatter_map.bev_shape, 1.0, "auto")
    assert set(torch.library.opcheck(torch.ops.bev_fusion.bev_pool, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("bind_pool", [bind_planned_pool, bind_bare_pool])
def test_torch_compile_has_no_graph_break(device, bind_pool):
    scatter_map = make_camera_map().to(device)
    inputs, function = make_random_inputs(scatter_map, 80), bind_pool(scatter_map)
    compiled = torch.compile(
        function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    assert all(
        map(
            torch.equal,
            compute_output_and_gradients(compiled, *inputs),
            compute_output_and_gradients(function, *inputs),
        )
    )


def test_autocast_sets_output_dtype_and_gradients_keep_input_dtypes(device):
    scatter_map = make_camera_map().to(device)
    depth, feat = make_random_inputs(scatter_map, 80)
    feat = feat.bfloat16()
    function = bind_bare_pool(scatter_map)
    results = compute_output_and_gradients(torch.autocast(device.type, torch.bfloat16)(function), depth, feat)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert_matches_reference(
        results[0], compute_reference_pool(scatter_map, depth.bfloat16(), feat).permute(0, 4, 1, 2, 3)
    )
    assert function(depth, feat).dtype == torch.float32


def test_bare_arrays_are_revalidated_after_modification(device):
    scatter_map = make_random_map(100).to(device)
    inputs, arguments = make_random_inputs(scatter_map, 13), make_bare_arguments(scatter_map, 13)
    bev_pool(*inputs, *arguments)
    arguments[1][5] = 10**6
    with pytest.raises(InputError, match="ranks_feat holds 1000000"):
        bev_pool(*inputs, *arguments)


def test_map_built_in_inference_mode_supports_autograd(device):
    with torch.inference_mode():
        scatter_map = make_random_map(100).to(device)
        inputs = make_random_inputs(scatter_map, 13)
        out = bind_bare_pool(scatter_map, 13)(*inputs)
    results = compute_output_and_gradients(
        bind_planned_pool(scatter_map), *(tensor.clone() for tensor in inputs)
    )
    torch.testing.assert_close(results[0], out)


@pytest.mark.gpu
@pytest.mark.parametrize("bind_pool", [bind_planned_pool, bind_bare_pool])
def test_cuda_graph_replays_forward_and_backward_on_new_inputs(bind_pool):
    scatter_map = MAP_FACTORIES["mixed"]().to("cuda")
    inputs, function = make_random_inputs(scatter_map, 80, torch.float16), bind_pool(scatter_map)
    # Loads the kernels through a copy, so that this map's point orderings remain uncached.
    compute_output_and_gradients(bind_pool(scatter_map.to("cpu").to("cuda")), *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = compute_output_and_gradients(function, *inputs)
    for static_input, new_input in zip(
        inputs, make_random_inputs(scatter_map, 80, torch.float16, seed=1), strict=True
    ):
        static_input.copy_(new_input)
    expected = compute_output_and_gradients(function, *inputs)
    graph.replay()
    assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
def test_cuda_graph_reads_modified_arrays_and_skips_out_of_range_indices():
    scatter_map = make_camera_map().to("cuda")
    inputs, arguments = (
        make_random_inputs(scatter_map, 80, torch.float16),
        make_bare_arguments(scatter_map, 80),
    )
    arrays = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    compute_output_and_gradients(bind_bare_pool(scatter_map), *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, *gradients = compute_output_and_gradients(lambda *pair: bev_pool(*pair, *arguments), *inputs)
    for array, original in zip(arrays, scatter_map.arrays, strict=True):
        for value in (-5, 2**31 - 1):
            array.fill_(value)
            graph.replay()
            assert not out.any()
            assert all(gradient.isfinite().all() for gradient in gradients)
        array.copy_(original)


@pytest.mark.gpu
def test_pooling_runs_on_any_thread_stream_and_device():
    last_device = torch.device("cuda", torch.cuda.device_count() - 1)
    scatter_map = make_camera_map().to(last_device)
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    expected = pool(scatter_map, depth, feat)
    # Leaves a block in torch's caching allocator, so that the thread's first CUDA call is the kernel launch.
    pool(scatter_map, depth, feat)
    with ThreadPoolExecutor(1) as executor:
        assert torch.equal(executor.submit(pool, scatter_map, depth, feat).result(), expected)
    delayed_feat = torch.zeros_like(feat)
    torch.cuda.synchronize(last_device)
    with torch.cuda.stream(torch.cuda.Stream(last_device)):
        torch.cuda._sleep(20_000_000)
        assert torch.equal(pool(scatter_map, depth, delayed_feat.copy_(feat)), expected)
