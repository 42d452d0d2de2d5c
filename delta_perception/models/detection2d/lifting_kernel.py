"""Box lifting as one CUDA kernel: its hundreds of small operations would take longer than the backbone."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from delta_perception.cameras.camera import RectifiedCamera
from delta_perception.cuda import KernelSource, load_kernel
from delta_perception.features import OBJECT_CHANNELS
from delta_perception.models.detection2d import lifting

WARP_SIZE = 32
# In the order of the kernel's `Parameters`.
KERNEL_PARAMETERS = (
    *(lifting.MIN_PROBABILITY, lifting.DUPLICATE_IOU, lifting.CROSS_CLASS_DUPLICATE_IOU),
    *(
        lifting.EGO_BODY_MIN_WIDTH,
        lifting.EGO_BODY_MIN_TOP,
        lifting.MIN_RANGE_M,
        lifting.MAX_RANGE_M,
        lifting.RANGE_SAMPLE_COUNT,
    ),
    *(lifting.EDGE_SIGMA_RATIO, lifting.GROUND_SIGMA_RAD, lifting.BORDER_PIXELS),
    *(
        lifting.OCCLUSION_PRIOR_OVERLAPPED,
        lifting.OCCLUSION_PRIOR_DEFAULT,
        lifting.HEIGHT_OUTLIER_WEIGHT,
        lifting.HEIGHT_OUTLIER_SIGMA,
    ),
    *(
        lifting.LOG_WIDTH_SIGMA,
        lifting.WIDTH_OUTLIER_WEIGHT,
        lifting.TOP_INSET_M,
        lifting.OUTLIER_LIKELIHOOD,
        lifting.CONTACT_INSET_M,
    ),
    *(lifting.MIN_LIKELIHOOD, lifting.FOOTPRINT_SIGMA_RATIO, lifting.OVERHEAD_ANGLE_RAD),
)


class _BoxLiftArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("probabilities", "boxes", "views", "valid_mask")),
        *((name, ctypes.c_void_p) for name in ("class_labels", "size_priors", "projected")),
        *((name, ctypes.c_int) for name in ("label_count", "class_count", "rows", "columns")),
        ("parameters", ctypes.c_float * len(KERNEL_PARAMETERS)),
    )


def get_lifting_source(query_count: int) -> KernelSource:
    return KernelSource.from_file(Path(__file__).with_name("lifting.cu"), "lift_boxes", QUERIES=query_count)


class CudaBoxLifter(lifting.BoxLifter):
    """A `BoxLifter` that projects boxes with `lifting.cu`."""

    def project_boxes(self, probabilities: Tensor, boxes: Tensor) -> Tensor:
        camera_count, query_count, label_count = probabilities.shape
        probabilities, boxes = probabilities.contiguous(), boxes.contiguous()
        projected = boxes.new_empty(camera_count, query_count, 2 + len(OBJECT_CHANNELS))
        tensors = (
            probabilities,
            boxes,
            self._views,
            self._valid_mask,
            self._class_labels,
            self._size_priors,
            projected,
        )
        arguments = _BoxLiftArguments(
            *(tensor.data_ptr() for tensor in tensors),
            label_count,
            len(self._class_labels),
            self._rows,
            self._columns,
            KERNEL_PARAMETERS,
        )
        load_kernel(get_lifting_source(query_count), boxes.device).launch(
            camera_count * query_count, WARP_SIZE, arguments
        )
        return projected


def create_box_lifter(
    cameras: Sequence[RectifiedCamera],
    valid_mask: Tensor,
    labels: Sequence[str],
    classes: Sequence[str],
    max_range: float,
) -> lifting.BoxLifter:
    """Create the box lifter for the device of `valid_mask`."""
    return (CudaBoxLifter if valid_mask.is_cuda else lifting.BoxLifter)(
        cameras, valid_mask, labels, classes, max_range
    )
