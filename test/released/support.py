"""Paths and subprocess helpers. This directory imports only the names that the user docs show."""

import subprocess
import sys
import tomllib
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
DATA_DIRECTORY = Path(__file__).resolve().parent / "data"
MODEL_PATH = DATA_DIRECTORY / "fitted.safetensors"
RIG_PATH = DATA_DIRECTORY / "rig_version_1.yaml"
TIMEOUT_S = 240


def build_command(executable, *arguments):
    """Return the command line that calls the entry point of `executable` in pyproject.toml."""
    scripts = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts[executable].split(":")
    return [sys.executable, "-c", f"import {module}; {module}.{function}()", *map(str, arguments)]


def run_process(command):
    """Return the standard output of `command`, which must exit with status 0."""
    process = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_cli(*arguments):
    return run_process(build_command("delta-perception", *arguments))


def assert_contains(actual_names, expected_names):
    """Assert that `actual_names` has each of the whitespace-separated `expected_names`."""
    missing_names = sorted(set(expected_names.split()) - set(actual_names))
    assert not missing_names, f"Released names are missing: {missing_names}"
