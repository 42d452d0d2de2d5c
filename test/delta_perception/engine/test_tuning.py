import pytest
import torch

from delta_perception import convert, tune
from delta_perception.engine.tuning import compute_relative_error
from delta_perception.errors import InputError
from test.delta_perception.engine.support import make_small_resnet, make_video


def make_noisy_video(frame_count, device, noise=0.01):
    generator = torch.Generator().manual_seed(3)
    clip = make_video((1, 3, 96, 96), frame_count, blob_size=8)
    return [(frame + noise * torch.randn(frame.shape, generator=generator)).to(device) for frame in clip]


def test_tuned_thresholds_save_work_within_the_budget_on_new_frames(device):
    module, clip = make_small_resnet(16).to(device), make_noisy_video(18, device)
    network, progress_calls = convert(module, clip[0]), []
    tuning = tune(network, clip[:12], 0.05, progress=lambda *call: progress_calls.append(call))
    assert network.thresholds == tuning.thresholds
    assert 0 < tuning.held_out_trial.error <= 0.05
    assert tuning.held_out_trial.work_share < 0.5 < tuning.curve[0].work_share
    assert progress_calls[-1][0] == progress_calls[-1][1]
    assert (
        compute_relative_error(
            [module(frame) for frame in clip[12:]], [network(frame) for frame in clip[12:]]
        )
        <= 0.055
    )


def test_thresholds_over_budget_on_held_out_frames_are_scaled_down():
    clip = make_noisy_video(9, "cpu")
    fading = [clip[0] * (1 - 0.03 * index) for index in range(3)]  # unlike the abrupt changes before it
    network = convert(make_small_resnet(16), clip[0])
    tuning = tune(network, [clip[0], -clip[0]] * 3 + fading, 0.005)
    assert tuning.held_out_trial.error <= 0.005
    assert tuning.curve[4].error > 0.005
    assert tuning.thresholds.input < 0.8


def test_threshold_increase_that_overfits_is_rejected():
    clip = make_noisy_video(9, "cpu")
    network = convert(make_small_resnet(16), clip[0])

    layer_rms = network.compute_relative_thresholds(1.0).layers

    def get_relative_threshold(name):
        return network.thresholds.layers.get(name, 0) / layer_rms[name]

    def compute_non_monotonic_error(dense, sparse):
        if sparse[0] is sparse[1] or network.thresholds.input > 0.05:
            return 1.0
        return 0.0 if get_relative_threshold("parts.stem.0") > 0.2 else 0.03

    tune(network, [clip[0]] * 9, 0.05, error=compute_non_monotonic_error)
    assert get_relative_threshold("parts.stem.0") == pytest.approx(0.15)
    assert get_relative_threshold("parts.last.0") == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("frame_indices", "options", "message"),
    [
        ([0, 1, 2, 3], {}, "at least 9 frames, not 4"),
        ([0] * 9, {}, "any threshold would pass"),
        (range(9), {"task": lambda output: (output > 0.2).nonzero()}, "Give `tune` an `error`"),
    ],
)
def test_unsuitable_clip_or_task_is_rejected(frame_indices, options, message):
    clip = make_noisy_video(9, "cpu")
    with pytest.raises(InputError, match=message):
        tune(convert(make_small_resnet(16), clip[0]), (clip[index] for index in frame_indices), **options)
