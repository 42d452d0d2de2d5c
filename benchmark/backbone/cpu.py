"""Times the default model's backbone on two CPU cores on plaza-4, against torch's dense fp32 variants."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from benchmark.backbone.timing import print_header, print_row, time_frames
from benchmark.backbone.video import (
    create_video_parser,
    find_people,
    format_agreement,
    load_default_thresholds,
)
from benchmark.backbone.workloads import HELD_OUT, WORKLOADS
from delta_perception import convert
from delta_perception.models.detection2d.detr import load_detr

DENSE_FRAME_COUNT = 4  # dense timings are independent of the image content


def build_dense_variants(backbone: nn.Module, frames: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    folded = fuse(deepcopy(backbone)).to(memory_format=torch.channels_last)
    variants = {"eager, batch norm folded, channels-last": folded}
    if hasattr(torch.jit, "optimize_for_inference"):  # absent in torch 2.16
        traced = torch.jit.trace(deepcopy(backbone), frames)
        variants["TorchScript, frozen for oneDNN"] = torch.jit.optimize_for_inference(traced)
    return variants | {"torch.compile, frozen": torch.compile(folded, options={"freezing": True})}


@torch.no_grad()
def main() -> None:
    options = create_video_parser(__doc__).parse_args()
    torch.set_num_threads(2)
    model, clip = load_detr(options.model, torch.device("cpu")), WORKLOADS["plaza-4"](options.data, HELD_OUT)
    network = convert(model.backbone, clip[0], load_default_thresholds())
    variants = build_dense_variants(model.backbone, clip[0])
    for run in variants.values():
        time_frames(run, clip[:2])
    dense_ms = {name: time_frames(run, clip[:DENSE_FRAME_COUNT]).mean() for name, run in variants.items()}
    sparse_ms = time_frames(lambda frames: network(frames, copy=False), clip).mean()
    print_header("backbone", "milliseconds", "sparse speed-up")
    for name, milliseconds in {**dense_ms, "sparse": sparse_ms}.items():
        print_row(name, f"{milliseconds:.0f}", f"{milliseconds / sparse_ms:.2f}")

    network.reset()
    fastest = variants[min(dense_ms, key=dense_ms.__getitem__)]
    dense_people, sparse_people = (find_people(model, run, clip) for run in (fastest, network))
    print(
        f"dense detections matched: {format_agreement(dense_people, sparse_people)}; "
        f"sparse detections matched: {format_agreement(sparse_people, dense_people)}"
    )


if __name__ == "__main__":
    main()
