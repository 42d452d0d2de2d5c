"""Tunes a lift-splat model's encoder and then its decoder, each against the output of the head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bev_fusion.decoders.lift_splat.decoder import LiftSplatDecoder
from bev_fusion.decoders.lift_splat.voxels import decode_voxel_labels
from bev_fusion.settings import FusionSettings
from delta_perception.engine import tune
from delta_perception.models.interface import Preprocessor
from delta_perception.models.lift_splat.encoder import LiftSplatModel
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY, ModelFile
from delta_tools.tuning.adapter import ModelThresholds, ProgressCallback, TuningAdapter
from delta_tools.tuning.clips import Clip

HIGH_CONFIDENCE_SCORE, MATCH_MIN_SCORE = 0.4, 0.3


class LiftSplatTuningAdapter(TuningAdapter):
    """The tuning adapter for a lift-splat model whose first head channels are the per-class heat maps."""

    count_label = "high-confidence cells"

    def __init__(self, file: ModelFile, model: LiftSplatModel, preprocessors: Sequence[Preprocessor]) -> None:
        self.thresholds, self._config = file.thresholds, model.config
        self._encoder = model.create_encoder(len(preprocessors), *model.config.input_size)
        self._encoder.set_cameras(
            [preprocessor.camera for preprocessor in preprocessors],
            torch.stack([preprocessor.valid_mask for preprocessor in preprocessors]),
        )
        self._decoder = LiftSplatDecoder(file, FusionSettings(), model.device)
        self._decoder.configure_geometry(
            {
                preprocessor.camera.name: (preprocessor.camera, model.config.build_frustum())
                for preprocessor in preprocessors
            }
        )
        assert self._encoder.engine
        assert self._decoder.network.engine
        self.networks = [(ENCODER_KEY, self._encoder.engine), (DECODER_KEY, self._decoder.network.engine)]
        self.bytes_per_frame = self._decoder.network.input.nbytes

    def run_inference(self, images: list[Tensor]) -> Tensor:
        return self._run_decoder(self.networks[0][1](images[0], copy=False))

    def _run_decoder(self, outputs: Sequence[Tensor]) -> Tensor:
        self._decoder.splat_layers(self._encoder.build_layers(outputs))
        output: Tensor = self._decoder.network()
        return output

    def extract_result(self, outputs: Tensor) -> Tensor:
        return outputs[0, : len(self._config.classes)].float().sigmoid().half()

    def count_confident(self, results: list[Tensor]) -> int:
        return sum(int((scores > HIGH_CONFIDENCE_SCORE).sum()) for scores in results)

    def compute_error(self, dense: list[Tensor], sparse: list[Tensor]) -> float:
        """Return the mean absolute score difference over cells where either run exceeds MATCH_MIN_SCORE."""
        differences = torch.cat(
            [
                (expected - actual)[expected.maximum(actual) > MATCH_MIN_SCORE]
                for expected, actual in zip(dense, sparse, strict=True)
            ]
        )
        return differences.float().abs().mean().nan_to_num().item()

    def compute_retained_fraction(self, dense: list[Tensor], sparse: list[Tensor]) -> float:
        match_masks = (
            torch.cat(
                [
                    candidate[reference > HIGH_CONFIDENCE_SCORE] > MATCH_MIN_SCORE
                    for reference, candidate in zip(*runs, strict=True)
                ]
            )
            for runs in ((dense, sparse), (sparse, dense))
        )
        return min(mask.double().mean().nan_to_num(1).item() for mask in match_masks)

    def search_thresholds(
        self, clip: Clip, budget: float, progress: ProgressCallback
    ) -> ModelThresholds | None:
        """Tune the encoder and then the decoder, each with half of `budget`."""
        if not self.is_informative(self.run_clip(clip, {}).results, budget):
            return None
        [frames], [(_, encoder), (_, decoder)] = clip, self.networks
        tune(
            encoder,
            frames,
            budget / 2,
            task=lambda outputs: self.extract_result(self._run_decoder(outputs)),
            error=self.compute_error,
            progress=lambda done, total: progress(done / total / 2),
        )
        pooled = []
        for images in frames:
            self.run_inference([images])
            pooled.append(decoder.input.clone())
        tune(
            decoder,
            pooled,
            budget / 2,
            task=self.extract_result,
            error=self.compute_error,
            progress=lambda done, total: progress((1 + done / total) / 2),
        )
        return {key: network.thresholds for key, network in self.networks}


class VoxelTuningAdapter(LiftSplatTuningAdapter):
    """The tuning adapter for a lift-splat model with a voxel head.

    Floor and empty voxels would dominate the error, so both map to label 0. A voxel is ignored if it has
    label 0 in both the dense and the sparse run.
    """

    count_label = "occupied voxels"

    def extract_result(self, outputs: Tensor) -> Tensor:
        floor_classes = self._config.head_settings["floor_classes"]
        labels = [0 if name in floor_classes else label for label, name in enumerate(self._config.classes, 1)]
        return outputs.new_tensor([*labels, 0], dtype=torch.uint8)[decode_voxel_labels(outputs, self._config)]

    def count_confident(self, results: list[Tensor]) -> int:
        return sum(int(labels.count_nonzero()) for labels in results)

    def compute_error(self, dense: list[Tensor], sparse: list[Tensor]) -> float:
        """Return the fraction of differing voxels among those that are occupied in either run."""
        pairs = list(zip(dense, sparse, strict=True))
        occupied_count = self.count_confident([expected | actual for expected, actual in pairs])
        return sum(int((expected != actual).sum()) for expected, actual in pairs) / max(occupied_count, 1)

    def compute_retained_fraction(self, dense: list[Tensor], sparse: list[Tensor]) -> float:
        return 1 - self.compute_error(dense, sparse)
