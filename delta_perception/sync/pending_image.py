"""Deferred and asynchronous decoding of image messages."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from delta_perception.cameras.decoding import decode_image
from delta_perception.cameras.depth_decoding import decode_depth
from delta_perception.cameras.frames import DepthImage, PendingUpload
from delta_perception.cameras.pixel_sample import PixelSample
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import get_stamp_ns

UploadFunction = Callable[[np.ndarray], PendingUpload]

# OpenCV's decoders and numpy's copies release the GIL.
THREAD_POOL = ThreadPoolExecutor(min(max(os.cpu_count() or 1, 2), 16), "image_decoder")


class DecodedImage(NamedTuple):
    pixels: np.ndarray
    encoding: str
    pending_upload: PendingUpload | None
    pixel_sample: PixelSample


def read_image(message: Any, upload: UploadFunction | None) -> DecodedImage:
    pixels, encoding = decode_image(message)
    return DecodedImage(pixels, encoding, upload(pixels) if upload else None, PixelSample(pixels, encoding))


def read_depth(message: Any, upload: UploadFunction | None) -> DepthImage:
    values = decode_depth(message)
    return DepthImage(values, upload(values) if upload else None)


class PendingImage[Decoded: (DecodedImage, DepthImage)]:
    """An image message that is decoded by `start_decoding`, or else lazily by `get_result`."""

    def __init__(
        self,
        message: Any,
        decode: Callable[[Any, UploadFunction | None], Decoded],
        upload: UploadFunction | None,
    ) -> None:
        self.message = message
        self.stamp_ns = get_stamp_ns(message)
        self.is_compressed = not hasattr(message, "encoding")
        self._decode: Callable[[], Decoded] = partial(decode, message, upload)
        self._future: Future[Decoded] | None = None
        self._raw_result: Decoded | None = None

    def start_decoding(self) -> None:
        """Decode a compressed image on a worker thread. A raw image is only a view, created inline."""
        if self.is_compressed:
            self._future = self._future or THREAD_POOL.submit(self._decode)
        else:
            with suppress(InputError):  # `get_result` raises it again
                self._raw_result = self._decode()

    def is_busy(self) -> bool:
        future = self._raw_result.pending_upload if self._raw_result else self._future
        return future is not None and not future.done()

    def get_result(self) -> Decoded:
        return self._future.result() if self._future else self._raw_result or self._decode()
