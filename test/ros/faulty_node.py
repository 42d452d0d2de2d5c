"""perception_node with faults that signals inject into its backbone.

SIGUSR1 makes it fail as on a corrupt CUDA context. SIGUSR2 stalls the next frame set until RESUME_SIGNAL.
"""

import re
import signal
import time
from dataclasses import replace
from threading import Event
from types import SimpleNamespace

from delta_perception.backbone_stage import BackboneStage
from delta_perception.ros import worker
from delta_tools.ros.perception_node import PERCEPTION_NODE

RESUME_SIGNAL = signal.SIGHUP
STALL_S = 3600  # on the worker's clock


def get_stalled_stamp_ns(node_process):
    """Return the stamp of the frame set on which `node_process` has stalled, or None before the stall."""
    match = re.search(r"Stalled at (\d+) ns", node_process.read_output())
    return match and int(match[1])


def add_faulty_components(node):
    encode_frames, resumed = BackboneStage.encode_frames, Event()

    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def stall_frame_set(stage, frame_set, *arguments, **options):
        BackboneStage.encode_frames = encode_frames
        print(f"Stalled at {frame_set.stamp_ns} ns", flush=True)
        resumed.wait()
        worker.time = SimpleNamespace(monotonic=lambda: time.monotonic() + STALL_S)
        return encode_frames(stage, frame_set, *arguments, **options)

    signal.signal(signal.SIGUSR1, lambda *_: setattr(BackboneStage, "encode_frames", raise_cuda_error))
    signal.signal(signal.SIGUSR2, lambda *_: setattr(BackboneStage, "encode_frames", stall_frame_set))
    signal.signal(RESUME_SIGNAL, lambda *_: resumed.set())
    PERCEPTION_NODE.add_components(node)


PROGRAM = replace(PERCEPTION_NODE, add_components=add_faulty_components)

if __name__ == "__main__":
    PROGRAM.run()
