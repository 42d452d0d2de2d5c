"""Times `delta-perception replay --no-preview` on bags of JPEG streams, from start-up to the last file.

    python benchmark/replay_speed.py --data DATA --device cuda

Each stream is the plaza video from a different start frame, and all use its camera's extrinsics.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
from commands import create_argument_parser, get_model_options, print_header, print_row, run_command

from delta_perception.cameras import Rig, load_rig
from delta_tools.bags.video_bag import make_bag
from delta_tools.bags.video_sources import VideoFrame, read_video

# Name: (camera count, width, height, frame set count).
CASES = {
    "four": (4, 768, 576, 495),
    "small": (1, 384, 288, 495),
    "large": (8, 1920, 1440, 150),
}
STREAM_OFFSET_FRAMES = 100
STEPS = ("decode", "input_wait", "backbone", "fusion", "output_wait")


def write_streams_bag(
    data_directory: Path, bag: Path, camera_count: int, width: int, height: int, frame_count: int
) -> None:
    [camera] = load_rig(data_directory / "plaza" / "calibration.json").cameras
    video_frames = list(read_video(data_directory / "plaza" / "view001.avi"))
    stream_offset = min(STREAM_OFFSET_FRAMES, (len(video_frames) - frame_count) // max(camera_count - 1, 1))
    video_sources = {
        f"camera{index}": (
            VideoFrame(timing.time_ns, cv2.resize(frame.load_pixels(), (width, height)), timing.frame_number)
            for timing, frame in zip(
                video_frames[:frame_count], video_frames[index * stream_offset :], strict=False
            )
        )
        for index in range(camera_count)
    }
    make_bag(bag, Rig(tuple(replace(camera, name=name) for name in video_sources)), video_sources)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--frames", type=int, help="the maximum number of frame sets per case")
    parser.add_argument("--bags", type=Path, help="a directory in which to keep the bags for the next run")
    arguments = parser.parse_args()
    titles = (f"{step.replace('_', ' ').capitalize()}, ms" for step in STEPS)
    print_header("Streams", "Frame sets", "Per second", *titles, "Work skipped", "Start-up, s", "Total, s")
    with TemporaryDirectory() as temporary_directory:
        for case in arguments.cases:
            camera_count, width, height, frame_count = CASES[case]
            frame_count = min(frame_count, arguments.frames or frame_count)
            bag, output_directory = (
                (arguments.bags or Path(temporary_directory)) / f"{case}-{frame_count}",
                Path(temporary_directory, case),
            )
            if not bag.exists():
                write_streams_bag(arguments.data, bag, camera_count, width, height, frame_count)
            start = time.perf_counter()
            if not run_command(
                "replay", bag, "--out", output_directory, "--no-preview", *get_model_options(arguments)
            ):
                sys.exit(1)
            total_s = time.perf_counter() - start
            report = json.loads((output_directory / "report.json").read_text())
            timings = report["timings"]
            print_row(
                f"{camera_count} of {width}\N{MULTIPLICATION SIGN}{height}",
                report["frame_sets"],
                f"{timings['frame_sets_per_second']:.1f}",
                *(f"{timings[f'{step}_ms']['mean']:.2f}" for step in STEPS),
                f"{report['work_skipped']:.0%}",
                f"{timings['start_up_s']:.1f}",
                f"{total_s:.1f}",
            )


if __name__ == "__main__":
    main()
