"""The image resampling and box lifting kernels."""

import pytest
import torch

from delta_perception.cameras.resampling import RESAMPLE_KERNEL
from delta_perception.cuda import compile_kernel
from delta_perception.models.detection2d.ground_classes import DEFAULT_SIZE_PRIORS
from delta_perception.models.detection2d.lifting import BoxLifter
from delta_perception.models.detection2d.lifting_kernel import CudaBoxLifter, get_lifting_source
from test.support.scenes import make_rectified_camera

GPU = "cuda"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_87", "sm_89", "sm_90", "sm_120"])
def test_kernels_compile(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for source in (RESAMPLE_KERNEL, get_lifting_source(100)):
        assert source.name.encode() in compile_kernel(source, architecture)


@pytest.mark.gpu
def test_cuda_box_lifter_matches_the_cpu_reference():
    cameras = [
        make_rectified_camera(position=(0, 0, height), pitch=pitch)
        for height, pitch in ((0.5, 0), (2.5, 15), (7, 50), (5, 88))
    ] * 3
    generator = torch.Generator().manual_seed(0)
    classes, labels = list(DEFAULT_SIZE_PRIORS), ["N/A", *reversed(DEFAULT_SIZE_PRIORS)]
    probabilities = (3 * torch.randn(len(cameras), 100, len(labels), generator=generator)).softmax(-1)
    boxes = torch.rand(len(cameras), 100, 4, generator=generator)
    boxes[..., 2:] = 0.02 + 0.6 * boxes[..., 2:] ** 2
    boxes[:, :10] = boxes[:, 10:20] + 0.005
    valid_mask = torch.ones(len(cameras), 480, 640, dtype=torch.bool)
    valid_mask[::2, 400:, :200] = False
    expected = BoxLifter(cameras, valid_mask, labels, classes, 40.0).project_boxes(probabilities, boxes)
    lifter = CudaBoxLifter(cameras, valid_mask.to(GPU), labels, classes, 40.0)
    actual = lifter.project_boxes(probabilities.to(GPU), boxes.to(GPU)).cpu()
    kept = expected[..., 0] > 0
    assert 400 < kept.sum() < 1100
    assert torch.equal(actual[..., 0] > 0, kept)
    torch.testing.assert_close(actual[kept], expected[kept], atol=2e-3, rtol=2e-3)
