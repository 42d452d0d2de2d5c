"""Runs a model's encoder and decoder as one CUDA graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bev_fusion.decoders.interface import FusibleDecoder, HeadOutput
from delta_perception.engine import Joint
from delta_perception.features import DenseLayer, SparseLayer
from delta_perception.models.interface import Encoder, FusibleEncoder


class FusedGraph:
    """The CUDA graph of an encoder and a decoder. Call `run_encoder`, then `run_decoder`, per frame set.

    The graph decodes the encoder's full batch before it is known which cameras are active. So it runs only
    after a frame set in which all were active, and the decoder is rerun separately if a camera is inactive.
    """

    def __init__(self, decoder: FusibleDecoder[Any]) -> None:
        self.is_enabled = False  # whether the next frame set runs as one graph
        self._decoder = decoder
        self._encoder: Any = None
        self._scatter_map: object = None  # the map that `_graph` was captured with
        self._graph: Callable[[], None] | None = None

    def reset(self) -> None:
        """Run the next frame set as two stages. The captured graph is kept."""
        if self.is_enabled:
            self._decoder.invalidate_change_masks()
        self.is_enabled = False

    def run_encoder(self, encoder: Encoder) -> Sequence[SparseLayer | DenseLayer]:
        """Return the encoder's output layers. While enabled, also decode them."""
        is_new_encoder = encoder is not self._encoder
        if is_new_encoder:
            self.reset()
            self._encoder, self._graph = encoder, None
        if not (self.is_enabled and self._graph):
            return encoder()
        self._graph()
        layers: Sequence[DenseLayer] = self._encoder.output_layers
        return layers

    def run_decoder(self, inputs: Mapping[str, Any], classes: tuple[str, ...]) -> HeadOutput:
        """Return the decoder's output for `inputs`: that of the graph, if it decoded exactly those."""
        decoder = self._decoder
        if decoder.scatter_map is not self._scatter_map:
            self.reset()
            self._scatter_map, self._graph = decoder.scatter_map, None
        is_full_batch = decoder.is_full_batch(inputs, self._encoder)
        if self.is_enabled and is_full_batch:
            return decoder.read_output(classes)
        self.reset()
        output = decoder(inputs, classes)
        if is_full_batch:
            self._graph = self._graph or _fuse_stages(self._encoder, decoder)
            self.is_enabled = True
        return output


def _fuse_stages(encoder: FusibleEncoder, decoder: FusibleDecoder[Any]) -> Callable[[], None]:
    def launch_stages() -> None:
        encoder.launch()
        decoder.launch(encoder)

    engines = [engine for engine in (encoder.engine, decoder.engine) if engine]
    return Joint(engines, launch_stages) if len(engines) == 2 else launch_stages
