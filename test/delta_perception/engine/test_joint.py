import pytest
import torch
from torch import nn

from delta_perception import convert
from delta_perception.engine import Joint
from delta_perception.engine.cuda import runner
from test.delta_perception.engine import support
from test.delta_perception.engine.support import make_small_resnet, make_video, randomise_weights


def make_network_chain(example, gain=1):
    """Return two networks, and a function that runs them with a torch operation in between."""
    head = randomise_weights(nn.Conv2d(16, 4, 3)).to(example.device)
    head.weight *= gain
    first = convert(make_small_resnet(16).to(example.device), example, 0.05)
    second = convert(head, first(example), 0.05)
    first.reset()

    def run_chain():
        second.input.copy_(first(first.input, copy=False).flip(2))
        return second(second.input, copy=False).float(), first.changed_outputs()[0]

    return first, second, run_chain


def test_joint_graph_equals_separate_calls(device):
    clip = [frame.to(device) for frame in make_video((2, 3, 64, 96), frame_count=6)]
    clip += [clip[0].roll(offset, 3) for offset in range(1, 5)] + clip
    (reference, _, run_reference), (*networks, run_chain) = (
        make_network_chain(clip[0]),
        make_network_chain(clip[0]),
    )
    joint, dense_modes = Joint(networks, run_chain), set()
    for index, frame in enumerate(clip):
        for network in (reference, networks[0]):
            network.input.copy_(frame)
            if index == 4:
                network.reset(1)
        assert all(map(torch.equal, joint(), run_reference()))
        assert networks[0].last_frame == reference.last_frame
        dense_modes.add(reference.last_frame.dense)
    assert dense_modes == {False, True}


@pytest.mark.gpu
def test_overflow_inside_graph_reruns_frame():
    frame = make_video((1, 3, 64, 96))[0].to(support.GPU)
    *networks, run_chain = make_network_chain(frame, gain=1000)
    joint = Joint(networks, run_chain)
    for _ in range(3):
        joint()
    networks[0].input.mul_(200)
    with pytest.warns(RuntimeWarning, match="overflowed"):
        assert joint()[0].isfinite().all()


@pytest.mark.gpu
def test_frame_number_wraparound_preserves_changes(monkeypatch):
    monkeypatch.setattr(runner, "MAX_FRAME_NUMBER", 3)
    clip = [frame.to(support.GPU) for frame in make_video((1, 3, 64, 96), frame_count=9)]
    network = convert(make_small_resnet(16).to(support.GPU), clip[0])
    previous = network(clip[0])
    for frame in clip[1:]:
        current = network(frame)
        assert torch.equal(network.changed_outputs()[0], (current != previous).any(dim=1))
        previous = current
    network.reset()
    assert torch.equal(network(clip[-1]), current)
