"""The interface between tuning and a model family, and the measurements common to all families."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from delta_perception.engine import DeltaNetwork, Thresholds
from delta_tools.tuning.clips import Clip

ModelThresholds = Mapping[str, Thresholds]
ProgressCallback = Callable[[float], None]  # receives the completed fraction

# The error of a constant result must exceed this multiple of the budget, or any threshold would pass.
MIN_FROZEN_ERROR_RATIO = 2
MIN_OBJECT_COUNT = 10  # high-confidence detections over all frames and cameras of a split


@dataclass(frozen=True)
class TuningMetrics:
    """Metrics relative to the dense network. `milliseconds` is the engine's time for one frame set."""

    error: float
    kept_share: float
    work_share: float
    milliseconds: float


@dataclass(frozen=True)
class ClipRun:
    """The results and mean costs of one run over a clip, excluding the first frame, which is always dense."""

    results: list[Any]
    work_share: float
    milliseconds: float


class TuningAdapter(ABC):
    """Runs, scores and tunes the networks of one model."""

    networks: list[tuple[str, DeltaNetwork]]  # each with its key: ENCODER_KEY or DECODER_KEY
    thresholds: ModelThresholds  # the model's thresholds before tuning
    count_label = "high-confidence detections"  # what `count_confident` counts
    bytes_per_frame = 0  # memory that the search needs in addition to the images

    @abstractmethod
    def run_inference(self, images: list[Tensor]) -> Any:
        """Run the networks on one frame of a clip: one batch of `images` per image size."""

    @abstractmethod
    def extract_result(self, outputs: Any) -> Any:
        """Return the task's result for `outputs`, small enough to store for every frame."""

    @abstractmethod
    def count_confident(self, results: list[Any]) -> int:
        """Return the number of high-confidence predictions in `results`."""

    @abstractmethod
    def compute_error(self, dense: list[Any], sparse: list[Any]) -> float: ...

    @abstractmethod
    def compute_retained_fraction(self, dense: list[Any], sparse: list[Any]) -> float: ...

    @abstractmethod
    def search_thresholds(
        self, clip: Clip, budget: float, progress: ProgressCallback
    ) -> ModelThresholds | None:
        """Return thresholds within `budget`, or None if `clip` is not informative enough to evaluate them."""

    def apply_thresholds(self, thresholds: ModelThresholds) -> None:
        for key, network in self.networks:
            network.thresholds = thresholds.get(key, Thresholds())
            network.reset()

    def run_clip(self, clip: Clip, thresholds: ModelThresholds | None) -> ClipRun:
        """Run `clip` with `thresholds`. With None, every frame is computed densely."""
        results, work_shares, durations_s = [], [], []
        for index, images in enumerate(zip(*clip, strict=True)):
            if thresholds is None or index == 0:
                self.apply_thresholds(thresholds or {})
            if images[0].is_cuda:
                torch.cuda.synchronize(images[0].device)
            start = time.perf_counter()
            outputs = self.run_inference(list(images))
            durations_s.append(time.perf_counter() - start)
            work_shares.append(np.mean([network.last_frame.work_share for _, network in self.networks]))
            results.append(self.extract_result(outputs))
        return ClipRun(results[1:], float(np.mean(work_shares[1:])), 1000 * float(np.mean(durations_s[1:])))

    def compute_metrics(self, dense: ClipRun, run: ClipRun) -> TuningMetrics:
        result_pair = dense.results, run.results
        return TuningMetrics(
            self.compute_error(*result_pair),
            self.compute_retained_fraction(*result_pair),
            run.work_share,
            run.milliseconds,
        )

    def is_informative(self, dense: list[Any], budget: float) -> bool:
        """Whether both the training and the held-out frames contain enough objects and enough motion."""
        held_out_start = compute_held_out_start(len(dense))
        return all(
            self.count_confident(subset) >= MIN_OBJECT_COUNT
            and self.compute_error(subset[1:], subset[:1] * (len(subset) - 1))
            > MIN_FROZEN_ERROR_RATIO * budget
            for subset in (dense[:held_out_start], dense[held_out_start:])
        )


def compute_held_out_start(frame_count: int) -> int:
    """Return the index of the first held-out frame, as the engine's `tune` splits a clip."""
    return frame_count - frame_count // 3
