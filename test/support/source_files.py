"""Parses the repository's Python files, for the tests of its import rules."""

import ast
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def parse_modules(*directories):
    """Return the syntax tree of each Python file under `directories`, by repository-relative path."""
    return {
        path.relative_to(REPOSITORY): ast.parse(path.read_bytes())
        for directory in directories
        for path in sorted((REPOSITORY / directory).rglob("*.py"))
    }


def list_imports(tree):
    """Return the dotted names that `tree` imports at any depth. `from a import b` gives `a.b`."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names
