"""The `delta-perception play` command, which publishes a bag's camera topics to running nodes."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from delta_perception.ros.settings import NO_DEPTH


def run_play_command(
    bag: Annotated[
        Path, typer.Argument(metavar="BAG", help="A rosbag2 directory, or an .mcap or .db3 file.")
    ],
    *,
    rig: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Play only this rig file's cameras.")
    ] = None,
    lock_step: Annotated[
        bool, typer.Option(help="Wait for each frame set's grid, instead of playing at the recorded rate.")
    ] = True,
    rate: Annotated[
        float, typer.Option(metavar="NUMBER", min=0.001, help="Without lock-step: the playback speed factor.")
    ] = 1.0,
    namespace: Annotated[str, typer.Option(metavar="NAME", help="The nodes' namespace.")] = "",
    list_topics: Annotated[
        bool, typer.Option("--list", help="Only print each camera's image and depth topic.")
    ] = False,
) -> None:
    """Play a bag's cameras to running nodes, once they are active. Needs ROS."""
    from delta_perception.ros.program import require_ros

    require_ros()
    from delta_perception.cameras import load_rig
    from delta_perception.ros.transport.dds_profile import enable_large_message_profile
    from delta_tools.bags import Bag
    from delta_tools.bags.cameras import find_cameras
    from delta_tools.progress import create_progress_bar
    from delta_tools.ros.client import open_ros_client
    from delta_tools.ros.player import BagPlayer

    enable_large_message_profile()
    with Bag(bag) as recording, ExitStack() as stack:
        bag_rig = find_cameras(recording, load_rig(rig) if rig else None)
        if list_topics:
            typer.echo(
                "\n".join(
                    f"{camera.image_topic} {camera.depth_topic or NO_DEPTH}" for camera in bag_rig.cameras
                )
            )
            return
        client = stack.enter_context(open_ros_client("bag_player", namespace))
        image_counts = [recording.topics[camera.image_topic].count for camera in bag_rig.cameras]
        player = BagPlayer(client, recording, bag_rig)
        total, unit = (max(image_counts), "frame sets") if lock_step else (sum(image_counts), "images")
        typer.echo("Waiting for the nodes to be active.", err=True)
        played_count = 0
        with create_progress_bar(total, unit) as progress:
            for _ in player.play_bag_in_lock_step() if lock_step else player.play_bag_at_recorded_rate(rate):
                played_count += 1
                progress.update()
    for warning in recording.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(f"Played {played_count} {unit}.")
