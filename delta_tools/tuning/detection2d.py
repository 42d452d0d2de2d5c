"""Tunes the default model's backbone against the detections of its transformer."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.engine import DeltaNetwork, Thresholds, convert_cached_module, tune
from delta_perception.models.detection2d import agreement
from delta_perception.models.detection2d.agreement import ScoredBoxes
from delta_perception.models.detection2d.encoder import Detection2DModel
from delta_perception.models.model_file import ENCODER_KEY
from delta_tools.tuning.adapter import ModelThresholds, ProgressCallback, TuningAdapter
from delta_tools.tuning.clips import Clip


class _TransformerHead:
    """Maps the backbone's features to boxes, with the scores of the model's selected classes."""

    def __init__(self, model: Detection2DModel, network: DeltaNetwork) -> None:
        transformer, self._features = model.detr.transformer, network(network.input)
        positions = transformer.build_positional_weights(*self._features.shape[2:])
        self._run_transformer = GraphedFunction(partial(transformer, self._features, positions), model.device)
        self._label_indices = torch.tensor(
            list(map(model.detr.labels.index, model.classes)), device=model.device
        )

    def __call__(self, features: Tensor) -> ScoredBoxes:
        self._features.copy_(features)
        scores, boxes = self._run_transformer()
        return ScoredBoxes(scores[..., self._label_indices], boxes.clone())


class Detection2DTuningAdapter(TuningAdapter):
    def __init__(self, model: Detection2DModel, images: list[Tensor]) -> None:
        self.thresholds = {ENCODER_KEY: model.thresholds}
        self.networks = [(ENCODER_KEY, convert_cached_module(model.detr.backbone, batch)) for batch in images]
        self._detectors = [_TransformerHead(model, network) for _, network in self.networks]

    def run_inference(self, images: list[Tensor]) -> list[Tensor]:
        return [network(batch, copy=False) for (_, network), batch in zip(self.networks, images, strict=True)]

    def extract_result(self, outputs: list[Tensor]) -> ScoredBoxes:
        return ScoredBoxes.concatenate_batches(
            [detect(features) for detect, features in zip(self._detectors, outputs, strict=True)]
        )

    def count_confident(self, results: list[ScoredBoxes]) -> int:
        return int((ScoredBoxes.concatenate_batches(results).scores > agreement.HIGH_CONFIDENCE_SCORE).sum())

    def compute_error(self, dense: list[ScoredBoxes], sparse: list[ScoredBoxes]) -> float:
        return agreement.compute_score_loss(
            ScoredBoxes.concatenate_batches(dense), ScoredBoxes.concatenate_batches(sparse)
        )

    def compute_retained_fraction(self, dense: list[ScoredBoxes], sparse: list[ScoredBoxes]) -> float:
        return agreement.compute_retained_fraction(
            ScoredBoxes.concatenate_batches(dense), ScoredBoxes.concatenate_batches(sparse)
        )

    def search_thresholds(
        self, clip: Clip, budget: float, progress: ProgressCallback
    ) -> ModelThresholds | None:
        """Tune the network of each image size, and return the minimum of each threshold over them."""
        self.apply_thresholds({})
        informative = [
            (network, detect, frames)
            for (_, network), detect, frames in zip(self.networks, self._detectors, clip, strict=True)
            if self.is_informative([detect(network(batch, copy=False)) for batch in frames], budget)
        ]
        tuned: list[Thresholds] = []
        for network, detect, frames in informative:
            tuning = tune(
                network,
                frames,
                budget,
                task=detect,
                error=self.compute_error,
                progress=lambda done, total: progress((len(tuned) + done / total) / len(informative)),
            )
            tuned.append(tuning.thresholds)
        if not tuned:
            return None
        layers = {
            name: min(thresholds.layers.get(name, 0.0) for thresholds in tuned) for name in tuned[0].layers
        }
        return {
            ENCODER_KEY: replace(tuned[0], input=min(thresholds.input for thresholds in tuned), layers=layers)
        }
