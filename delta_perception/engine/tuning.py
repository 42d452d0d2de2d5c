"""Searches thresholds within an error budget, first layer to last, and validates them on held-out frames."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from delta_perception.engine.network import DeltaNetwork
from delta_perception.engine.thresholds import Thresholds, validate_threshold
from delta_perception.errors import InputError

# Fractions of a camera's contrast, or of a layer's root mean square.
THRESHOLD_LEVELS = (0.0, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.22, 0.32, 0.45, 0.6, 0.8)
# The effect of a single layer on the error is below the noise, so later layers are tuned in groups.
LAYER_GROUP_COUNT = 10
# Early layers start this many levels lower: they are cheap, and all later layers amplify their errors.
EARLY_LAYER_LEVEL_OFFSET = 2
GLOBAL_BUDGET_FRACTION = 0.75  # of the budget, for the initial level of all layers
VALIDATION_SCALES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)
MIN_FRAME_COUNT = 9


@dataclass(frozen=True)
class TuningTrial:
    """The metrics of one run over a clip. The means exclude the first frame, which is always dense."""

    scale: float
    error: float
    work_share: float
    milliseconds: float


@dataclass(frozen=True)
class TuningResult:
    """The result of `tune`. `curve` has held-out trials at several scales; `held_out_trial` is at scale 1."""

    thresholds: Thresholds
    budget: float
    training_trial: TuningTrial
    held_out_trial: TuningTrial
    curve: list[TuningTrial]


def compute_relative_error(dense: list[Any], sparse: list[Any]) -> float:
    """Return `norm(sparse - dense) / norm(dense)` over all frames and outputs."""
    dense_tensors, sparse_tensors = (
        [leaf for leaf in pytree.tree_leaves(run) if isinstance(leaf, Tensor)] for run in (dense, sparse)
    )
    if not dense_tensors or [leaf.shape for leaf in dense_tensors] != [leaf.shape for leaf in sparse_tensors]:
        raise InputError(
            "The task's results are not tensors of a fixed shape. Give `tune` an `error` for them."
        )
    pairs = list(zip(dense_tensors, sparse_tensors, strict=True))
    squared_error = sum(
        float((expected.float() - actual.float()).square().sum()) for expected, actual in pairs
    )
    squared_norm = sum(float(expected.float().square().sum()) for expected, _ in pairs)
    return math.sqrt(squared_error / squared_norm) if squared_norm else math.inf if squared_error else 0.0


def tune(
    network: DeltaNetwork,
    frames: Iterable[Any],
    budget: float = 0.05,
    *,
    task: Callable[[Any], Any] = lambda output: output,
    error: Callable[[list[Any], list[Any]], float] = compute_relative_error,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> TuningResult:
    """Set the highest thresholds found whose error is within `budget` on `network`, and reset it.

    frames: consecutive inputs, or tuples of them. The last third is held out, and may scale the result down.
    task: maps the network's output for one frame to the result of interest, such as detections.
    error: compares the task's dense results with its sparse ones; each is a list with one entry per frame.
    progress: called with the number of completed search steps and their total.
    """
    validate_threshold("The error budget", budget)
    if not isinstance(network, DeltaNetwork):
        raise InputError(f"tune takes what `convert` returns, not a {type(network).__name__}.")
    frames = list(frames)
    if len(frames) < MIN_FRAME_COUNT:
        raise InputError(
            f"Tuning needs at least {MIN_FRAME_COUNT} frames, not {len(frames)}. Give it a longer clip."
        )
    held_out_start = len(frames) - len(frames) // 3
    network.threshold_scale = 1.0
    held_out, training = (
        _ClipEvaluator(network, subset, task, error)
        for subset in (frames[held_out_start:], frames[:held_out_start])
    )
    if not training.compute_frozen_error() > budget:
        raise InputError(
            f"This clip changes so little that a constant result is within the budget ({budget}), and any "
            "threshold would pass. Give it a clip with representative motion."
        )
    thresholds, training_trial = _search_thresholds(
        training, network.compute_relative_thresholds(1.0), budget, progress
    )

    curve = [replace(held_out.run(thresholds.apply_scale(scale)), scale=scale) for scale in VALIDATION_SCALES]
    accepted = [trial for trial in curve if trial.scale == 0 or (trial.scale <= 1 and trial.error <= budget)]
    held_out_trial = accepted[-1]
    if held_out_trial.scale < 1:
        thresholds = thresholds.apply_scale(held_out_trial.scale)
        training_trial = training.run(thresholds)
        curve = [replace(trial, scale=trial.scale / (held_out_trial.scale or 1)) for trial in curve]
    network.thresholds = thresholds
    network.reset()
    return TuningResult(thresholds, budget, training_trial, replace(held_out_trial, scale=1.0), curve)


class _ClipEvaluator:
    """Measures thresholds on a clip against the dense network's results."""

    def __init__(
        self,
        network: DeltaNetwork,
        frames: Sequence[Any],
        task: Callable[[Any], Any],
        error: Callable[[list[Any], list[Any]], float],
    ) -> None:
        self._network, self._frames, self._task, self._error = network, frames, task, error
        self._dense_results = self._run_frames(Thresholds())[0]

    @torch.no_grad()
    def _run_frames(self, thresholds: Thresholds) -> tuple[list[Any], float, float]:
        """Return the task's results, the mean work share and the mean milliseconds, without frame 0."""
        network = self._network
        network.thresholds = thresholds
        network.reset()
        results, work_shares, durations_s = [], [], []
        for frame in self._frames:
            if network.device.type == "cuda":  # excludes the task's pending GPU work from the timing
                torch.cuda.synchronize(network.device)
            start = time.perf_counter()
            output = network(*frame) if isinstance(frame, tuple | list) else network(frame)
            durations_s.append(time.perf_counter() - start)
            work_shares.append(network.last_frame.work_share)
            results.append(self._task(output))
        return results[1:], float(np.mean(work_shares[1:])), 1000 * float(np.mean(durations_s[1:]))

    def compute_frozen_error(self) -> float:
        """Return the error of repeating the first dense result for every frame."""
        return self._error(self._dense_results, self._dense_results[:1] * len(self._dense_results))

    def run(self, thresholds: Thresholds) -> TuningTrial:
        results, work_share, milliseconds = self._run_frames(thresholds)
        return TuningTrial(1.0, self._error(self._dense_results, results), work_share, milliseconds)


def _search_thresholds(
    evaluator: _ClipEvaluator,
    unit_thresholds: Thresholds,
    budget: float,
    progress: Callable[[int, int], None],
) -> tuple[Thresholds, TuningTrial]:
    """Search a level in `THRESHOLD_LEVELS` for the input and for each group of layers.

    A global level is chosen first, since a task's error jumps with the first change and then grows slowly.
    Then each group, first to last, is raised within an equal part of the remaining budget.
    `unit_thresholds` are the relative thresholds for the fraction 1.
    """
    names = list(unit_thresholds.layers)
    bounds = sorted({0, *np.geomspace(1, max(1, len(names)), LAYER_GROUP_COUNT).round().astype(int)})
    groups = [names[start:end] for start, end in pairwise(bounds)]
    # The input comes first. The offset decays to 0 over the first quarter of the layers.
    level_offsets = [
        1,
        *(math.ceil(EARLY_LAYER_LEVEL_OFFSET * max(0, 1 - 4 * end / bounds[-1])) for end in bounds[1:]),
    ]

    def build_thresholds(levels: list[int]) -> Thresholds:
        fractions = {
            name: THRESHOLD_LEVELS[level]
            for group, level in zip(groups, levels[1:], strict=True)
            for name in group
        }
        return Thresholds(
            THRESHOLD_LEVELS[levels[0]],
            {name: fraction * unit_thresholds.layers[name] for name, fraction in fractions.items()},
        )

    progress(0, len(level_offsets) + 1)
    for global_level in reversed(range(len(THRESHOLD_LEVELS))):
        levels = [max(0, global_level - offset) for offset in level_offsets]
        trial = evaluator.run(build_thresholds(levels))
        if trial.error <= GLOBAL_BUDGET_FRACTION * budget:
            break

    max_error, group_budget = trial.error, (budget - trial.error) / len(levels)
    for index in range(len(levels)):
        progress(index + 1, len(levels) + 1)
        max_error += group_budget
        while levels[index] + 1 < len(THRESHOLD_LEVELS):
            raised_levels = [level + (group_index == index) for group_index, level in enumerate(levels)]
            candidate = evaluator.run(build_thresholds(raised_levels))
            # An increase that lowers the error by more than one group's budget overfits the clip.
            if (
                not trial.error - group_budget <= candidate.error <= max_error
                or candidate.work_share > trial.work_share
            ):
                break
            levels, trial = raised_levels, candidate
    progress(len(levels) + 1, len(levels) + 1)
    return build_thresholds(levels), trial
