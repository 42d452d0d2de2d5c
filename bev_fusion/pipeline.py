"""Runs the backbone stage and the fusion stage in one process."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import call
from time import perf_counter

from bev_fusion.decoders.interface import FusibleDecoder
from bev_fusion.fused_graph import FusedGraph
from bev_fusion.fusion_stage import FusionStage
from bev_fusion.result import FusionResult
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneOutput, BackboneStage
from delta_perception.cameras import Frame, FrameSet
from delta_perception.cuda import synchronize_stream
from delta_perception.errors import InputError
from delta_perception.models.registry import get_model_family, identify_model
from delta_perception.settings import BackboneSettings


@dataclass(frozen=True, eq=False)
class PipelineOutput:
    """The result of one frame set, and the stages' statistics."""

    result: FusionResult
    backbone: BackboneOutput  # its features are valid until the next frame set
    backbone_s: float  # includes the decoder's device work if it ran in the fused graph
    fusion_s: float


class FusionRejectedError(InputError):
    """The backbone stage processed a frame set, and the fusion stage rejected its features."""

    backbone: BackboneOutput
    backbone_s: float

    def __reduce__(self) -> tuple[type[InputError], tuple[object, ...]]:
        """Pickle only the message: `backbone` may hold GPU tensors, which must not leave this process."""
        return InputError, self.args


class PerceptionPipeline:
    """Owns both stages, their reset and their fused CUDA graph. It is stateful: call it from one thread."""

    def __init__(
        self,
        backbone_settings: BackboneSettings,
        fusion_settings: FusionSettings,
        camera_names: Sequence[str],
    ) -> None:
        _validate_model_families(backbone_settings.model, fusion_settings.model)
        self.fusion = FusionStage(fusion_settings)
        self.backbone = BackboneStage(backbone_settings, camera_names)
        decoder = self.fusion.decoder
        self.fused_graph = FusedGraph(decoder) if isinstance(decoder, FusibleDecoder) else None

    def process(self, frame_set: FrameSet[Frame]) -> PipelineOutput:
        """Run both stages on `frame_set`. If `frame_set.after_jump` is set, reset both first."""
        if frame_set.after_jump:
            self.reset()
        graph = self.fused_graph
        start_s = perf_counter()
        backbone = self.backbone.encode_frames(frame_set, graph.run_encoder if graph else call)
        if not (graph and graph.is_enabled):
            synchronize_stream(self.backbone.device)  # otherwise enqueued work would be timed as fusion
        encoded_s = perf_counter()
        try:
            result = self.fusion.process(backbone.features, graph.run_decoder if graph else None)
        except InputError as error:
            rejection = FusionRejectedError(*error.args)
            rejection.backbone, rejection.backbone_s = backbone, encoded_s - start_s
            raise rejection from error
        return PipelineOutput(result, backbone, encoded_s - start_s, perf_counter() - encoded_s)

    def reset(self) -> None:
        """Discard all earlier frames. Compiled kernels, scatter maps and CUDA graphs are kept."""
        self.backbone.reset()
        self.fusion.reset()
        if self.fused_graph:
            self.fused_graph.reset()


def _validate_model_families(backbone_model: str, fusion_model: str) -> None:
    backbone_family, fusion_family = (
        get_model_family(identify_model(model), model).name for model in (backbone_model, fusion_model)
    )
    if backbone_family != fusion_family:
        raise InputError(
            f"BackboneSettings.model is {backbone_model} (family {backbone_family}), but "
            f"FusionSettings.model is {fusion_model} (family {fusion_family}). Set the same model in both."
        )
