"""A bounded store of frame sets and their teacher labels."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from bev_fusion.result import Detection
from delta_perception.cameras import Camera, Frame
from delta_perception.cameras.exposure import GainController
from delta_perception.cameras.rectification import Rectifier
from delta_perception.models.lift_splat.config import ModelConfig
from delta_tools.fitting.surfaces import LABEL_STRIDE


def create_rectifiers(
    cameras: Sequence[Camera], config: ModelConfig, device: torch.device
) -> list[Rectifier]:
    return [Rectifier(camera, *config.input_size, device) for camera in cameras]


def compute_sample_bytes(camera_count: int, config: ModelConfig, has_ranges: bool) -> int:
    """Return the size in bytes of one frame set's tensors in TrainingSamples."""
    pixel_count = camera_count * config.input_size[0] * config.input_size[1]
    return 3 * pixel_count + has_ranges * (
        2 * pixel_count // LABEL_STRIDE**2 + config.grid_size[0] * config.grid_size[1]
    )


class TrainingSamples:
    """Rectified images and their labels on the device. Only the first `len(self)` entries are valid."""

    def __init__(
        self, rectifiers: Sequence[Rectifier], config: ModelConfig, capacity: int, has_ranges: bool
    ) -> None:
        self.rectifiers, self.cameras = rectifiers, [rectifier.camera for rectifier in rectifiers]
        self.device = device = rectifiers[0].valid_mask.device
        self.objects: list[list[Detection]] = []
        shape, label_capacity = (len(rectifiers), *config.input_size), capacity if has_ranges else 0
        self.images = torch.empty(capacity, *shape, 3, dtype=torch.uint8, device=device)
        label_shape = shape[0], shape[1] // LABEL_STRIDE, shape[2] // LABEL_STRIDE
        self.surface_labels = torch.empty(label_capacity, *label_shape, dtype=torch.int16, device=device)
        self.cell_states = torch.empty(label_capacity, *config.grid_size, dtype=torch.int8, device=device)
        self._gain_controllers = [GainController() for _ in rectifiers]

    def __len__(self) -> int:
        return len(self.objects)

    def add_sample(
        self,
        frames: Sequence[Frame],
        objects: Sequence[Detection],
        range_labels: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """Rectify and store `frames` with their labels. `range_labels` is a SurfaceLabeller's result."""
        index = len(self)
        camera_inputs = zip(frames, self._gain_controllers, self.rectifiers, self.images[index], strict=True)
        for frame, gain_controller, rectifier, image in camera_inputs:
            gain_controller.update(frame)
            rectifier(frame, gain_controller.gain, image)
        if range_labels:
            self.surface_labels[index], self.cell_states[index] = map(torch.from_numpy, range_labels)
        self.objects.append(list(objects))

    def count_classes(self, config: ModelConfig) -> Counter[str]:
        """Count the objects on the grid, by class."""
        return Counter(
            detection.label
            for objects in self.objects
            for detection in filter_detections_to_grid(objects, config)
        )

    def count_cells(self, state: int) -> int:
        return sum(int((cells == state).sum()) for cells in self.cell_states[: len(self)])


def filter_detections_to_grid(objects: Sequence[Detection], config: ModelConfig) -> list[Detection]:
    """Return the `objects` whose centres are on the grid of `config`."""
    (x, y), (rows, columns), cell_size = config.corner_m, config.grid_size, config.cell_size_m
    return [
        detection
        for detection in objects
        if 0 <= detection.x - x < columns * cell_size and 0 <= detection.y - y < rows * cell_size
    ]
