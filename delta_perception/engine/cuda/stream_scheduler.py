"""Assigns independent layers to different streams, so that a CUDA graph runs them concurrently."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from delta_perception.cuda.graphs import create_capture_stream
from delta_perception.engine.layers import EngineLayer

SIDE_STREAM_COUNT = 3


class StreamScheduler:
    """Assigns the layers of one frame to streams.

    `dependencies` is in launch order. Call `join_streams` before enqueuing torch operations.
    """

    def __init__(
        self, device: torch.device, dependencies: Mapping[EngineLayer, Sequence[EngineLayer]]
    ) -> None:
        self._dependencies = dependencies
        self._main_stream = torch.cuda.current_stream(device)
        side_count = SIDE_STREAM_COUNT if torch.cuda.is_current_stream_capturing() else 0
        self._side_streams = [create_capture_stream(device) for _ in range(side_count)]
        self._last_layer: dict[torch.cuda.Stream, EngineLayer] = {}  # least recently used first
        self._launched: dict[EngineLayer, tuple[torch.cuda.Stream, torch.cuda.Event]] = {}

        # A layer's stream passes to the reader with the longest remaining dependency chain.
        self._successor: dict[EngineLayer, EngineLayer] = {}
        path_length = dict.fromkeys(dependencies, 0)
        for layer in reversed(list(dependencies)):
            for source in dependencies[layer]:
                if path_length[layer] + 1 > path_length[source]:
                    path_length[source], self._successor[source] = path_length[layer] + 1, layer

    @contextmanager
    def select_stream(self, layer: EngineLayer) -> Iterator[bool]:
        """Make the stream of `layer` current. Yield whether its kernel may overlap the previous one."""
        sources = [source for source in self._dependencies[layer] if source in self._launched]
        stream = self._find_stream(layer, sources)
        events = [event for other, event in map(self._launched.__getitem__, sources) if other != stream]
        for event in events:
            stream.wait_event(event)
        with torch.cuda.stream(stream):
            yield self._last_layer.pop(stream, None) is not None and not events
        self._last_layer[stream], self._launched[layer] = layer, (stream, stream.record_event())

    def _find_stream(self, layer: EngineLayer, sources: list[EngineLayer]) -> torch.cuda.Stream:
        inherited = {
            candidate
            for candidate, layer_on_stream in self._last_layer.items()
            if layer_on_stream in sources and self._successor[layer_on_stream] is layer
        }
        if not sources:
            return self._main_stream
        idle = [stream for stream in self._side_streams if stream not in self._last_layer]
        busy = [stream for stream in self._last_layer if stream != self._main_stream]
        return next(
            (candidate for candidate in (self._main_stream, *self._side_streams) if candidate in inherited),
            (*idle, *busy, self._main_stream)[0],
        )

    def join_streams(self) -> None:
        for stream in self._last_layer.keys() - {self._main_stream}:
            self._main_stream.wait_stream(stream)
        self._last_layer.clear()
        self._launched.clear()
