import json
import os
import subprocess
import sys

import numpy as np
import pytest
from harness import PROGRAMS, PYTHONPATH, dbgext, line_of, need_dependency, need_package
from vocabulary import survey

from dbgext import open_run

FAULTS = ("none", "epsilon", "scale", "transposed", "padding", "none")


@pytest.fixture(scope="module")
def variables():
    """DBGEXT_JAX_PYTHON names a Python that has another release of JAX, with Flax and Optax."""
    if "DBGEXT_JAX_PYTHON" in os.environ:
        return {}
    return {"PYTHONPATH": f"{PYTHONPATH}:{need_dependency('jax') / 'site-packages'}"}


def command(program, *words):
    return [os.environ.get("DBGEXT_JAX_PYTHON", sys.executable), PROGRAMS / program, *words]


@pytest.fixture(scope="module")
def record(tmp_path_factory, variables):
    def record(program, *words, flags=(), status=0):
        folder = tmp_path_factory.mktemp("jax") / "run"
        done = dbgext("run", "-o", folder, *flags, "--", *command(program, *words), env=variables)
        assert done.returncode == status, done.stderr
        return open_run(folder), done

    return record


def as_json(*words):
    return json.loads(dbgext(*words, "--json").stdout)


def from_line(run, marker, program="jax_features.py"):
    line = line_of(program, marker)
    return [each for each in run if each.role == "output" and (each.source or "").endswith(line)]


@pytest.fixture(scope="module")
def features(record, tmp_path_factory):
    kernel = tmp_path_factory.mktemp("kernel") / "kernel.npy"
    return *record("jax_features.py", kernel, flags=["--inputs"], status=3), np.load(kernel)


def test_the_program_prints_the_same_and_its_effects_happen_once(features, variables, tmp_path):
    run, done, _ = features
    words, environment = command("jax_features.py", tmp_path / "kernel.npy"), {**os.environ, **variables}
    bare = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert (bare.returncode, sorted(bare.stdout.splitlines())) == (3, sorted(done.stdout.splitlines()))
    assert done.stdout.count("by the program") == 2 and done.stdout.count("called back") == 1
    assert run.complete and run.info["exit_status"] == 3 and run.info["runtimes"] == ["jax"]


def test_loops_and_branches_are_recorded_as_they_ran(features):
    run = features[0]
    assert [each.max for each in from_line(run, "three trips") if each.op == "mul"] == [3, 9, 27]
    assert [each.op for each in from_line(run, "lax.cond") if each.op in ("sin", "cos")] == ["sin"]
    rows = [run.graph.maker(each) for each in from_line(run, "lax.scan") if each.op == "scan_row"]
    assert [each.arguments["index"] for each in rows if each] == [3, 2, 1, 0]


def test_a_cached_function_of_jax_gets_the_line_of_each_call(features):
    for marker in ("first where", "second where"):
        assert "select_n" in [each.op for each in from_line(features[0], marker)]


def test_a_custom_gradient_is_in_the_backward_pass(features):
    assert {each.phase for each in features[0] if each.op == "cosh"} == {"backward"}


def test_what_cannot_run_twice_is_one_operator(features):
    opaque = [each for each in features[0].graph if each.kind == "compiled"]
    assert [(each.op, each.arguments["name"]) for each in opaque[:2]] == [
        ("jit", "with_callback"),
        ("jit", "ahead"),
    ]
    assert [each.op for each in opaque[2:]] == ["shard_map", "pallas_call"]
    assert all(each.inputs and each.outputs for each in opaque)


def test_a_scan_over_layers_numbers_its_modules_and_weights(features):
    run = features[0]
    products = [each for each in run if each.op == "dot_general" and each.role == "output"]
    assert [each.scope for each in products if each.dtype == "bfloat16"] == ["layers.0.fc", "layers.1.fc"]
    names = {each.name for operator in run.graph for each in operator.inputs}
    assert {"layers.fc.kernel[0]", "layers.fc.kernel[1]"} <= names


def test_a_jitted_optax_step_is_an_update_whose_result_is_the_programs(features):
    run, _, kernel = features
    first, second = run.updates
    assert set(first.parameters) == {"blocks.0.kernel", "blocks.0.bias"} and second.step == first.step + 1
    before, after = (each.parameters["blocks.0.kernel"] for each in (first, second))
    records = {each.seq: each for each in run}
    assert after.before == before.after and np.array_equal(run.load(records[after.after]), kernel)
    gradient = records[after.gradient]
    assert (gradient.phase, gradient.scope) == ("backward", "blocks.0")


def test_the_vocabulary_describes_what_jax_computed(features):
    mismatches, functions, _ = survey(features[0])
    assert not mismatches
    assert {"matmul", "einsum", "where", "pooling", "sum", "cast", "stack"} <= functions.keys()


def test_check_finds_no_fault_in_a_healthy_program(features):
    run = features[0]
    gaps = [each.arguments for each in run.graph if each.op == "compiled_result"]
    assert all(each["error"] <= each["allowed"] for each in gaps)
    result = as_json("check", run.path)
    assert (result["faults"], result["findings"]) == ([], [])
    skipped = {op for each in result["skips"] for op in each["ops"] if not op.startswith("random_")}
    assert skipped == {"jit", "shard_map", "pallas_call"}


@pytest.fixture(scope="module")
def port(record):
    if "DBGEXT_JAX_PYTHON" not in os.environ:
        need_package("torch")
    return record("jax_port.py", "flax", *FAULTS)[0], record("jax_port.py", "torch", *FAULTS)[0]


def test_pytorch_that_only_loads_weights_is_left_out(port):
    run = port[0]
    assert run.complete and not run.ranks and run.info["runtimes"] == ["jax"]
    assert "torch only prepared data" in run.info["notes"][0]
    convolution = run.graph.maker(next(each for each in run if each.op == "conv_general_dilated"))
    assert (convolution.function, convolution.inputs[1].name) == ("convolution", "patches.kernel")


def test_a_port_agrees_with_pytorch_until_a_fault_which_is_placed(port):
    result = as_json("diff", *(each.path for each in port))
    assert [each["agree"] for each in result["results"]] == [True, False, False, False, False, True]
    found = {os.path.basename(each["source"]): each["reason"]["text"] for each in result["origins"]}
    assert found == {
        line_of("jax_port.py", "nn.LayerNorm(1e-2"): "eps is 0.01, and 1e-5 in the reference",
        line_of("jax_port.py", "scores /="): "scale is 0.0625, and 0.25 in the reference",
        line_of("jax_port.py", 'name="out")('): "its weight out.kernel is the reference's, transposed",
        line_of(
            "jax_port.py", 'name="patches"'
        ): "padding is [[1, 0], [1, 0]], and [[0, 0], [0, 0]] in the reference",
    }


def test_a_runtime_that_computes_beside_anothers_model_is_kept_and_not_called_the_same(record, port):
    run, _ = record("jax_port.py", "both", *FAULTS)
    assert [each.info["runtimes"] for each in run.ranks.values()] == [["torch"], ["jax"]]
    result = as_json("diff", run.path, port[1].path)
    assert not result["conclusive"] and "--trace jax" in result["incomplete"][0]


def test_optax_clips_and_accumulates_before_its_update_as_pytorch_does(record):
    if "DBGEXT_JAX_PYTHON" not in os.environ:
        need_package("torch")
    ours, theirs = (record("jax_recipe.py", each)[0] for each in ("jax", "torch"))
    assert len(ours.updates) == len(theirs.updates) == 2
    assert as_json("diff", ours.path, theirs.path)["verdict"] == "same"


def test_a_compiled_loop_stands_for_several_steps(record):
    result = as_json("diff", *(record("jax_faults.py", each)[0].path for each in ("loop", "steps")))
    assert (result["verdict"], [each["step"] for each in result["results"]]) == ("same", [0, 1, 2])


def test_a_lowering_that_disagrees_is_the_compilers_fault(record):
    (wrong, done), (right, _) = (record("jax_faults.py", each) for each in ("lowering", "sound_lowering"))
    (output,) = (each for each in wrong if each.seq in wrong.graph.step_outputs)
    assert wrong.load(output)[0] == float(done.stdout) == pytest.approx(np.tanh(-1 / 2.01))
    first = as_json("diff", wrong.path, right.path)["first"]
    assert first["reason"]["text"].startswith("the compiler is at fault: the compiled model gives")
    assert first["source"].endswith(line_of("jax_faults.py", "the compiled call"))
    assert [each["kind"] for each in as_json("check", wrong.path)["findings"]] == ["miscompiled"]


def test_a_nan_that_only_fast_math_lets_through_is_the_compilers(record):
    run, _ = record(
        "jax_faults.py", "fast_math", flags=["--stop-on", "nan", "--pass-over", "sqrt"], status=66
    )
    assert run.info["finding"]["reason"].startswith("the compiler is at fault")


def test_the_nan_scan_passes_a_mask_and_stops_inside_a_jitted_function(record):
    run, _ = record("jax_faults.py", "nan", flags=["--stats-only", "--stop-on", "nan"], status=66)
    finding = run.info["finding"]
    assert (finding["name"], finding["origin"], finding["step"]) == ("model/log", "made", 1)
    assert finding["source"].endswith(line_of("jax_faults.py", "makes the NaN"))


def test_a_childs_eager_updates_agree_with_jitted_ones(record):
    jitted, eager = (record("jax_faults.py", each)[0] for each in ("parent", "train_eager"))
    assert [set(each.parameters) for each in eager.updates] == [{"w", "b"}] * 3
    norms = {each.seq: each.norm for each in jitted}
    clipped = [norms[each.gradient] for each in jitted.updates[0].parameters.values()]
    assert np.linalg.norm(clipped) == pytest.approx(2)
    assert as_json("diff", eager.path, jitted.path)["verdict"] == "same"


def test_filters_choose_steps_and_operators(record):
    run, _ = record("jax_faults.py", "train", flags=["--step", "1", "--op", "tanh"])
    assert [(each.op, each.step) for each in run if each.role == "output"] == [("tanh", 1)]


def test_a_release_with_other_names_makes_the_run_incomplete(record):
    run, done = record("jax_faults.py", "renamed")
    assert done.stdout == "2.0\n" and not run.complete
    assert "is not a release that can be recorded" in run.gaps[0]
