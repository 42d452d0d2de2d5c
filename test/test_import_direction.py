"""Imports run one way: from program.py to node.py, and from test/ and benchmark/ to test/support/."""

import re
from pathlib import Path

import pytest

from test.support.source_files import list_imports, parse_modules


def test_the_node_does_not_import_the_program():
    path = Path("delta_perception/ros/node.py")
    imports = list_imports(parse_modules(path.parent)[path])
    assert [name for name in imports if name.startswith("delta_perception.ros.program")] == []


@pytest.mark.parametrize(
    ("directory", "forbidden_pattern"),
    [
        ("test", r"benchmark\b"),
        ("benchmark", r"test\b(?!\.support\b)"),
        ("test/support", r"test\b(?!\.support\b)"),
    ],
    ids=["test", "benchmark", "support"],
)
def test_tests_and_benchmarks_share_only_the_support_package(directory, forbidden_pattern):
    modules = parse_modules(directory)
    assert modules
    forbidden_imports = [
        f"{path}: {name}"
        for path, tree in modules.items()
        for name in list_imports(tree)
        if re.match(forbidden_pattern, name)
    ]
    assert forbidden_imports == []
