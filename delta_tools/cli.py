"""The `delta-perception` command. Each subcommand defers its slow imports until it runs."""

import sys

import typer

from delta_perception.errors import InputError
from delta_perception.runtime import set_up_runtime
from delta_perception.shutdown import StopInterrupt, StopRequest
from delta_tools.checkpoints.command import run_import_checkpoint_command
from delta_tools.demo.command import run_demo_command
from delta_tools.doctor.command import run_doctor_command
from delta_tools.evaluation.command import run_evaluate_command
from delta_tools.fitting.command import run_fit_command
from delta_tools.make_bag import run_make_bag_command
from delta_tools.options import expand_list_arguments
from delta_tools.replay.command import run_replay_command
from delta_tools.ros.play_command import run_play_command
from delta_tools.tuning.command import run_tune_command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("demo")(run_demo_command)
app.command("doctor")(run_doctor_command)
app.command("replay")(run_replay_command)
app.command("evaluate")(run_evaluate_command)
app.command("make-bag")(run_make_bag_command)
app.command("tune")(run_tune_command)
app.command("fit")(run_fit_command)
app.command("import-checkpoint")(run_import_checkpoint_command)
app.command("play")(run_play_command)


@app.callback()
def describe_app() -> None:
    """Compute bird's-eye-view grids and object detections from camera images."""


def main() -> None:
    set_up_runtime()
    stop = StopRequest()
    try:
        with stop.allow_interrupts():  # unwinding lets a command remove its partial output
            app(expand_list_arguments(sys.argv[1:]), prog_name="delta-perception")
    except StopInterrupt:
        sys.exit(128 + stop.signal_number)
    except (InputError, OSError) as error:  # a full disk or a permission error needs no traceback
        sys.exit(f"Error: {error}")
