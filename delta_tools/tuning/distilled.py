"""Tunes a distilled model: a lift-splat model with different steps between its encoder and decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bev_fusion.decoders.distilled.decoder import DistilledDecoder
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.settings import FusionSettings
from delta_perception.models.distilled.encoder import DistilledEncoder
from delta_perception.models.interface import Preprocessor
from delta_perception.models.lift_splat.encoder import LiftSplatModel
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY, ModelFile
from delta_tools.tuning.lift_splat import LiftSplatTuningAdapter


class DistilledTuningAdapter(LiftSplatTuningAdapter):
    def __init__(self, file: ModelFile, model: LiftSplatModel, preprocessors: Sequence[Preprocessor]) -> None:
        self.thresholds, self._config = file.thresholds, model.config
        self._distilled_encoder = encoder = DistilledEncoder(model, len(preprocessors))
        encoder.set_cameras(
            [preprocessor.camera for preprocessor in preprocessors],
            torch.stack([preprocessor.valid_mask for preprocessor in preprocessors]),
        )
        settings = FusionSettings(learned_free_space=model.config.head_settings["free_space"])
        self._distilled_decoder = decoder = DistilledDecoder(file, settings, model.device)
        decoder.configure_geometry(
            {
                preprocessor.camera.name: (preprocessor.camera, model.config.build_frustum())
                for preprocessor in preprocessors
            }
        )
        assert encoder.engine
        assert decoder.network.engine
        self.networks = [(ENCODER_KEY, encoder.engine), (DECODER_KEY, decoder.network.engine)]
        self.bytes_per_frame = decoder.network.input.nbytes

    def _run_decoder(self, outputs: Sequence[Tensor] | Tensor) -> Tensor:
        assert isinstance(outputs, Tensor)
        # The search passes copies, which lack the engine's channels-last layout.
        self._distilled_encoder.lifter(
            outputs.contiguous(memory_format=torch.channels_last),
            self._distilled_encoder.get_changed_output(),
        )
        self._distilled_decoder.splat_layers(self._distilled_encoder.lifter)
        output: Tensor = self._distilled_decoder.network()
        return output

    def extract_result(self, outputs: Tensor) -> Tensor:
        channels = len(self._config.classes) + self._config.head_settings["obstacles"]
        return outputs[0, :channels].float().sigmoid().half()

    def compute_head_output(self, images: Tensor) -> HeadOutput:
        """Run the next frame set of a clip, and return the head output that the stages would produce."""
        self._distilled_decoder.submit_output(self.run_inference([images]), self._distilled_encoder.lifter)
        return self._distilled_decoder.postprocessor.decode_output(tuple(range(len(images))))
