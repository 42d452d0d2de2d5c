"""Runs this checkout's `delta-perception` in a subprocess, for the benchmarks that time or score it."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY_ROOT))


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    data_directory, model = (os.environ.get(f"DELTA_PERCEPTION_{name}") for name in ("DATA", "MODEL"))
    parser.add_argument(
        "--data",
        type=Path,
        default=data_directory,
        required=not data_directory,
        help="the recordings directory",
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--model", default=model, help="a model file or directory, instead of the default hub model"
    )
    return parser


def get_model_options(arguments: argparse.Namespace) -> list[str]:
    return ["--device", arguments.device, *(["--model", arguments.model] if arguments.model else [])]


def run_command(*arguments: object, jobs: int = 1) -> bool:
    """Run the command and return whether it succeeded. The cores are divided among `jobs` processes."""
    search_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // jobs))} if jobs > 1 else {}
    command = [sys.executable, "-m", "delta_tools", *map(str, arguments)]
    environment = {**threads, **os.environ, "PYTHONPATH": search_path}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        print(f"{' '.join(command)} failed:\n{process.stderr[-2000:]}", file=sys.stderr, flush=True)
    return not process.returncode


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
