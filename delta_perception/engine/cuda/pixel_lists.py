"""The lists of pixels to recompute, with the layers that fill and read each list."""

import math
from collections import defaultdict
from ctypes import Structure, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from delta_perception.cuda import KernelSource, load_kernel
from delta_perception.engine.cuda.arguments import (
    KERNEL_DIRECTORY,
    MAX_LINKS,
    WARP_SIZE,
    GridDivisors,
    LayerArguments,
    PixelListArguments,
    ReaderLink,
    ReceptiveField,
    declare_fields,
    divide_round_up,
    get_address,
)
from delta_perception.engine.cuda.state import DeviceState
from delta_perception.engine.layers import CameraInputLayer, EngineLayer, LayerInput
from delta_perception.engine.plan import ExecutionPlan
from delta_perception.engine.windows import Window

THREADS_PER_BLOCK = 256
SEGMENTS_PER_BLOCK = 32
MAX_NOTIFIED_READERS = 36  # per changed pixel; above this, the reader scans the source instead
COLLECT_SOURCE = KernelSource.from_file(KERNEL_DIRECTORY / "pixel_lists.cu", "collect_pixels")
END_FRAME_SOURCE = KernelSource.from_file(KERNEL_DIRECTORY / "pixel_lists.cu", "end_frame")


class _CollectArguments(Structure):
    _fields_ = declare_fields(
        list=PixelListArguments,
        changes=c_void_p,
        frame=c_void_p,
        segments=GridDivisors,
        rows=ReceptiveField,
        columns=ReceptiveField,
        **dict.fromkeys(("camera_count", "width", "is_bit_mask", "is_only_source"), c_int),
    )


class _EndFrameArguments(Structure):
    _fields_ = declare_fields(frame=c_void_p, counts=c_void_p, report=c_void_p, counter_count=c_int)


@dataclass(frozen=True, eq=False)
class _PixelList:
    stamps: Tensor
    pixels: Tensor
    count: Tensor

    def to_arguments(self) -> PixelListArguments:
        return PixelListArguments(get_address(self.stamps), get_address(self.pixels), get_address(self.count))


class PixelLists:
    """The pixel lists of a plan. Layers that read the same sources through the same windows share a list.

    Each layer has a counter: the length of its list if it is the list's first reader, or the number of moving
    segments for a camera input. After a frame, `reported_counts` holds the counters, followed by the fp16
    overflow flag.
    """

    def __init__(self, plan: ExecutionPlan, state: DeviceState) -> None:
        self._state, self._layers = state, plan.layers
        self._counts = state.allocate_zeros(len(plan.layers))
        self._report = torch.zeros(len(plan.layers) + 1, dtype=torch.int32, pin_memory=True)
        self.reported_counts = self._report.numpy()
        self.count_index = {layer: index for index, layer in enumerate(plan.layers)}
        self._lists: dict[EngineLayer, _PixelList] = {}
        self._links: dict[EngineLayer, list[tuple[_PixelList, Window]]] = defaultdict(list)
        self._change_stamps: dict[EngineLayer, Tensor] = {}
        self.collected_inputs: dict[EngineLayer, list[LayerInput]] = defaultdict(list)

        first_readers: dict[frozenset[object], EngineLayer] = {}
        for layer in plan.layers:
            inputs = {
                (layer_input.source, *(axis.cache_key for axis in layer_input.window.axes)): layer_input
                for layer_input in layer.get_inputs()
            }
            if not inputs:
                continue
            first_reader = first_readers.setdefault(frozenset(inputs), layer)
            self.count_index[layer] = self.count_index[first_reader]
            if first_reader is layer:
                self._add_list(layer, list(inputs.values()))
            self._lists[layer] = self._lists[first_reader]
        for output in plan.output_layers:
            if output:
                self._allocate_change_stamps(output)

    def _add_list(self, reader: EngineLayer, inputs: list[LayerInput]) -> None:
        pixel_count = reader.shape.pixel_count
        pixel_list = _PixelList(
            self._state.allocate_zeros(pixel_count),
            self._state.allocate_zeros(pixel_count),
            self.get_counter(reader),
        )
        self._lists[reader] = pixel_list
        for layer_input in inputs:
            reader_count = math.prod(
                ReceptiveField.build_reader_mapping(axis).max_count for axis in layer_input.window.axes
            )
            links = self._links[layer_input.source]
            if (
                len(links) < MAX_LINKS
                and reader_count <= MAX_NOTIFIED_READERS
                and not isinstance(layer_input.source, CameraInputLayer)
            ):
                links.insert(
                    0 if layer_input.window.is_identity else len(links), (pixel_list, layer_input.window)
                )
            else:
                self.collected_inputs[reader].append(layer_input)
                self._allocate_change_stamps(layer_input.source)

    def _allocate_change_stamps(self, layer: EngineLayer) -> None:
        """Allocate the change stamps of `layer`: the number of the last frame that changed each pixel.

        A camera input has a bitmask instead.
        """
        if layer not in self._change_stamps and not isinstance(layer, CameraInputLayer):
            self._change_stamps[layer] = self._state.allocate_zeros(layer.shape.pixel_count)

    def get_dependencies(self, layer: EngineLayer) -> list[EngineLayer]:
        """Return the layers that must run before `layer`.

        These are its sources and, if it shares a pixel list, the earlier layer that collects that list.
        """
        first_reader = self._layers[self.count_index[layer]]
        collector = (
            [first_reader] if first_reader is not layer and self.collected_inputs[first_reader] else []
        )
        return [*(layer_input.source for layer_input in layer.get_inputs()), *collector]

    def get_counter(self, layer: EngineLayer) -> Tensor:
        return self._counts[self.count_index[layer]]

    def get_change_stamps(self, layer: EngineLayer) -> Tensor:
        """Return the number of the last frame that changed each pixel. `layer` must have change stamps."""
        return self._change_stamps[layer]

    def build_sparse_arguments(self, layer: EngineLayer) -> LayerArguments:
        links = self._links[layer]
        arguments = self._state.build_dense_arguments(layer).replace_fields(
            thresholds=get_address(self._state.thresholds[layer]),
            change_stamps=get_address(self._change_stamps.get(layer)),
            same_pixel_link_count=sum(window.is_identity for _, window in links),
            link_count=len(links),
            links=tuple(
                ReaderLink(reader_list.to_arguments(), *map(ReceptiveField.build_reader_mapping, window.axes))
                for reader_list, window in links
            ),
        )
        if pixel_list := self._lists.get(layer):
            arguments.pixel_list, arguments.pixel_list_length = (
                get_address(pixel_list.pixels),
                get_address(pixel_list.count),
            )
        return arguments

    def collect_pixels(
        self, reader: EngineLayer, layer_input: LayerInput, changes: Tensor, overlap: bool
    ) -> None:
        """Append to the list of `reader` each pixel whose `layer_input` window contains one of `changes`."""
        camera_count, _, height, width = reader.shape
        segments_per_row = divide_round_up(width, WARP_SIZE)
        arguments = _CollectArguments(
            self._lists[reader].to_arguments(),
            get_address(changes),
            get_address(self._state.frame),
            GridDivisors.from_size(height, segments_per_row),
            *map(ReceptiveField.build_source_mapping, layer_input.window.axes),
            camera_count,
            width,
            isinstance(layer_input.source, CameraInputLayer),
            len(reader.get_inputs()) == 1,
        )
        block_count = divide_round_up(camera_count * height * segments_per_row, SEGMENTS_PER_BLOCK)
        load_kernel(COLLECT_SOURCE, self._state.device).launch(
            block_count, THREADS_PER_BLOCK, arguments, overlap=overlap
        )

    def end_frame(self) -> None:
        """Enqueue the kernel that reports and resets the counters, and increments the frame number."""
        addresses = map(get_address, (self._state.frame, self._counts, self._report))
        arguments = _EndFrameArguments(*addresses, len(self._counts))
        load_kernel(END_FRAME_SOURCE, self._state.device).launch(1, THREADS_PER_BLOCK, arguments)

    def reset_stamps(self) -> None:
        if stamps := self._list_stamp_tensors():
            torch._foreach_zero_(stamps)

    def count_state_bytes(self) -> int:
        return sum(stamps.nbytes for stamps in self._list_stamp_tensors()) + sum(
            pixel_list.pixels.nbytes for pixel_list in set(self._lists.values())
        )

    def _list_stamp_tensors(self) -> list[Tensor]:
        return [
            *(pixel_list.stamps for pixel_list in set(self._lists.values())),
            *self._change_stamps.values(),
        ]
