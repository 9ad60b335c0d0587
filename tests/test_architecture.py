import ast

import pytest
from harness import ROOT

LAYERS = ["tensor", "runs", "compare", "host", "native", "runtimes", "probes", "report", "commands", "cli"]
SOURCES = sorted(path for path in (ROOT / "dbgext").glob("*/**/*.py"))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_those_before_it(layer):
    forbidden = {("dbgext", later) for later in LAYERS[LAYERS.index(layer) + 1 :]}
    for path in (ROOT / "dbgext" / layer).rglob("*.py"):
        for name in imported(path):
            assert tuple(name.split(".")[:2]) not in forbidden, f"{path} imports {name}"
            assert layer == "host" or name.partition(".")[0] not in ("gdb", "lldb"), f"{path} imports {name}"


def test_every_package_has_a_place_in_the_order():
    assert {path.relative_to(ROOT).parts[1] for path in SOURCES} == set(LAYERS)
