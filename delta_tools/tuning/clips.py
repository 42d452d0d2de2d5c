"""Converts a bag's frame sets into clips of preprocessed model input images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from delta_perception.cameras import Camera, Frame, FrameSet
from delta_perception.cameras.exposure import GainController
from delta_perception.errors import InputError
from delta_perception.models.interface import BackboneModel

MAX_CLIP_BYTES = 2**31

# For each image size, uint8 [frame, camera, row, column, 3].
Clip = list[Tensor]


class ClipBuilder:
    """Preprocesses frame sets for `model`, batching the cameras that have the same input size."""

    def __init__(self, model: BackboneModel, cameras: Sequence[Camera], device: torch.device) -> None:
        self.cameras_changed = False
        self._model = model
        self._cameras = {camera.name: camera for camera in cameras}
        self.preprocessors = {camera.name: model.create_preprocessor(camera) for camera in cameras}
        names_by_size = defaultdict(list)
        for name, preprocessor in self.preprocessors.items():
            names_by_size[preprocessor.valid_mask.shape].append(name)
        self.image_batches = [
            torch.zeros(len(names), *size, 3, dtype=torch.uint8, device=device)
            for size, names in names_by_size.items()
        ]
        self._images = {
            name: image
            for names, batch in zip(names_by_size.values(), self.image_batches, strict=True)
            for name, image in zip(names, batch, strict=True)
        }

    def compute_max_length(self, other_bytes_per_frame: int) -> int:
        """Return the maximum number of frames that fit in `MAX_CLIP_BYTES`."""
        return MAX_CLIP_BYTES // (other_bytes_per_frame + sum(batch.numel() for batch in self.image_batches))

    def iterate_clips(self, frame_sets: Iterable[FrameSet[Frame]], length: int) -> Iterator[Clip]:
        """Yield consecutive clips of `length` frames, all in the same buffer. The last may be shorter.

        A camera that is missing from a frame set repeats its previous image.
        """
        clip = [batch.new_empty(length, *batch.shape) for batch in self.image_batches]
        gain_controllers: dict[str, GainController] = defaultdict(GainController)
        frame_count = 0
        for frame_set in frame_sets:
            for name, frame in frame_set.frames.items():
                self._update_camera(frame.camera)
                gain_controllers[name].update(frame)
                self.preprocessors[name](frame, gain_controllers[name].gain, self._images[name])
            if len(gain_controllers) < len(self._cameras):
                continue
            for frames, batch in zip(clip, self.image_batches, strict=True):
                frames[frame_count] = batch
            frame_count = (frame_count + 1) % length
            if not frame_count:
                yield clip
        if frame_count:
            yield [frames[:frame_count] for frames in clip]

    def _update_camera(self, camera: Camera) -> None:
        """Rebuild the preprocessor of `camera` if its calibration has changed."""
        if camera == self._cameras[camera.name]:
            return
        preprocessor = self._model.create_preprocessor(camera)
        if preprocessor.valid_mask.shape != self.preprocessors[camera.name].valid_mask.shape:
            raise InputError(
                f"Camera {camera.name} changes its image's shape: the model input was "
                f"{tuple(self.preprocessors[camera.name].valid_mask.shape)}, and is now "
                f"{tuple(preprocessor.valid_mask.shape)}. Tune on another recording."
            )
        self._cameras[camera.name], self.preprocessors[camera.name] = camera, preprocessor
        self.cameras_changed = True
