import ast
import graphlib

import pytest
from harness import ROOT

LAYERS = [
    "support", "tensor", "operators", "runs", "numerics", "check.training", "check.replay", "verdict",
    "vendors", "api", "analyses", "native", "capture", "report", "debugger.host", "debugger.control",
    "debugger.values", "debugger.footprints", "debugger.hooks", "debugger.probes", "runtimes",
    "debugger.commands", "cli",
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "dbgext").glob("*/**/*.py"))
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(name):
    return next((each for each in LAYERS if f"{name}.".startswith(f"dbgext.{each}.")), None)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_those_before_it(layer):
    for path in (path for module, path in MODULES.items() if layer_of(module) == layer):
        for name in imported(path):
            assert layer_of(name) not in LAYERS[LAYERS.index(layer) + 1 :], f"{path} imports {name}"
            is_a_debugger = name.partition(".")[0] in ("gdb", "lldb")
            assert layer == "debugger.host" or not is_a_debugger, f"{path} imports {name}"


def test_a_shims_feed_imports_no_debugger():
    for module, path in MODULES.items():
        if "shim" in module.split("."):
            assert not [name for name in imported(path) if name.startswith("dbgext.debugger")], module


def test_every_package_has_a_place_in_the_order():
    assert {name for name in MODULES if not layer_of(name)} == {"dbgext.check", "dbgext.debugger"}
    assert set(map(layer_of, MODULES)) >= set(LAYERS)


def test_no_files_import_each_other_in_a_circle():
    needs = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imported(path)} - {module}
        for module, path in MODULES.items()
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= set(MODULES)


def test_the_verdict_decides_on_results_without_the_code_that_blames():
    order = [
        "summaries",
        "families",
        "side",
        "sketches",
        "pairing",
        "measuring",
        "results",
        "result",
        "blame",
        "engines",
        "runs",
        "repeated_steps",
        "long_runs",
        "training",
    ]
    for place, layer in enumerate(order):
        later = {("dbgext", "verdict", each) for each in order[place + 1 :]}
        modules = [each for each in MODULES if each.split(".")[:3] == ["dbgext", "verdict", layer]]
        assert modules, f"verdict/{layer} is gone"
        for module in modules:
            assert later.isdisjoint(tuple(name.split(".")[:3]) for name in imported(MODULES[module])), module


@pytest.mark.parametrize("runtime", ["jax", "openvino"])
def test_no_code_outside_a_runtimes_folder_names_it(runtime):
    for module, path in MODULES.items():
        if module.split(".")[:3] != ["dbgext", "runtimes", runtime]:
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
            texts = [
                str(each.value) for each in nodes if isinstance(each, ast.Constant) and each not in docstrings
            ]
            named = [each for each in (*texts, *imported(path)) if runtime in each.lower()]
            assert not named, f"{path} names {named}"
