import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pplkit"
LAYERS = [
    "__init__",
    "cli",
    "testing",
    "workflow",
    "report",
    "methods",
    "results",
    "checks",
    "geometry",
    "prediction",
    "structure",
    "density",
    "graph",
    "numerics",
    "files",
    "threads",
    "cache",
    "garbage",
    "clock",
    "errors",
]


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)
def test_imports_point_down(path):
    layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = (
            [f"{node.module}.{alias.name}" for alias in node.names]
            if isinstance(node, ast.ImportFrom)
            else [a.name for a in node.names]
            if isinstance(node, ast.Import)
            else []
        )
        for top, *rest in (name.split(".") for name in names):
            assert top != "pplkit" or not rest or rest[0] in LAYERS[LAYERS.index(layer) :]
            assert top != "pytensor" or layer in ("prediction", "structure", "density", "graph")
