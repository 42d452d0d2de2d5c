import numpy as np
import pytest
import torch

from bev_fusion.decoders.distilled.peaks import MAX_PEAKS, CudaPeakFinder, PeakFinder, get_peaks_source
from delta_perception.cuda import compile_kernel, synchronize_stream

BOX_CHANNEL_COUNT = 8


def find_peaks(output, visible, class_count, device):
    output, visible = output.to(device), visible.to(device)
    finder = (
        CudaPeakFinder(class_count, 0.5, output.shape, visible.device)
        if visible.is_cuda
        else PeakFinder(class_count, 0.5)
    )
    for _ in range(2):  # the first call must leave no state behind
        finder.submit_output(output, visible)
    synchronize_stream(visible.device)
    scores, table = finder.read_peaks()
    return scores, table[table[:, 1].argsort()]


def test_peak_is_visible_local_maximum_over_all_classes(device):
    output, visible = torch.full((2 + BOX_CHANNEL_COUNT, 6, 7), -9.0), torch.ones(6, 7, dtype=torch.bool)
    output[0, 0, 0], output[1, 1, 1] = 1, 2  # adjacent, so only the higher is a peak
    output[0, 5, 6] = 3  # in a corner
    output[0, 3, 4], output[0, 3, 3], visible[3, 4] = 5, 1, False  # adjacent to a higher, invisible cell
    output[0, 0, 5], output[1, 5, 0] = -0.1, torch.nan
    scores, table = find_peaks(output, visible, 2, device)
    assert table[:, 1].tolist() == [8, 24, 41]
    assert np.allclose(table[:, 0], torch.tensor([2.0, 1.0, 3.0]).sigmoid())
    assert table[0, 2:4].tolist() == [-9, 2]
    assert [scores[1, 1, 1], scores[0, 0, 5], scores[0, 3, 4], scores[1, 5, 0]] == [88, 48, 0, 0]


def test_highest_peaks_are_kept_above_max_peaks(device):
    output = torch.full((1 + BOX_CHANNEL_COUNT, 60, 60), -9.0)
    logits = torch.randperm(900, generator=torch.Generator().manual_seed(0)) / 256 + 0.25
    output[0, ::2, ::2] = logits.view(30, 30)
    _, table = find_peaks(output, torch.ones(60, 60, dtype=torch.bool), 1, device)
    assert sorted(table[:, 2]) == sorted(logits.tolist())[-MAX_PEAKS:]


@pytest.mark.gpu
@pytest.mark.parametrize("class_count", [0, 1, 3])
def test_kernel_equals_cpu_on_padded_rows(class_count):
    generator = torch.Generator().manual_seed(class_count)
    padded = (torch.randn(37, 53, 16, generator=generator) - 1).half()
    visible = torch.rand(37, 53, generator=generator) > 0.1
    expected, actual = (
        find_peaks(
            padded.to(device)[..., : class_count + BOX_CHANNEL_COUNT].permute(2, 0, 1),
            visible,
            class_count,
            device,
        )
        for device in ("cpu", "cuda")
    )
    assert len(expected[1]) > 100 or not class_count
    for actual_array, expected_array, tolerance in zip(actual, expected, (1, 1e-6), strict=True):
        assert actual_array.shape == expected_array.shape
        assert np.allclose(actual_array, expected_array, rtol=0, atol=tolerance)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("class_count", [0, 3])
def test_kernel_compiles(architecture, class_count, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert b"find_peaks" in compile_kernel(
        get_peaks_source(class_count, class_count + BOX_CHANNEL_COUNT), architecture
    )
