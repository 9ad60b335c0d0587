"""The edges and arguments of ggml's runs."""

import json
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_same_bits, need_dependency
from llama_file import write_llama
from tracing import record, record_in_both

from dbgext import open_run
from dbgext.runtimes import ggml

VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")


def listed_nodes(path):
    """Each step's tensors by address, and the computing nodes among them in their order."""
    steps = [({}, []), ({}, [])]
    for node in map(json.loads, path.read_text().splitlines()):
        tensors, nodes = steps[node["step"]]
        tensors[node["at"]] = node
        if node["is_node"] and node["op"] not in (*VIEWS, "NONE"):
            nodes.append(node)
    return steps


def base_of(tensors, address):
    node = tensors[address]
    return base_of(tensors, node["src"][0]) if node["op"] in VIEWS else node


def floats(node, first, count):
    return list(struct.unpack(f"{count}f", struct.pack(f"{count}i", *node["params"][first : first + count])))


# Q4_0 is repacked. The larger batch goes through BLAS, and without flash attention V is cached transposed.
@pytest.mark.parametrize(("matrices", "tokens", "mode"), [("Q4_0", 5, "list"), ("Q8_0", 40, "list-unfused")])
def test_llama_against_its_own_graph(tmp_path, build, llama, matrices, tokens, mode):
    weights = write_llama(tmp_path / "model.gguf", matrices)
    run, _ = record_in_both(tmp_path, [build("llama_model.cc", *llama), "model.gguf", tokens, mode])
    assert run.graph.operators == open_run(tmp_path / "lldb").graph.operators
    records, operators, cache_writes = {each.seq: each for each in run}, iter(run.graph), {}
    for step, (tensors, nodes) in enumerate(listed_nodes(tmp_path / "nodes.jsonl")):
        made = {}
        while nodes:
            operator = next(operators)
            group = [nodes.pop(0) for _ in operator.op.split("+")]
            assert (operator.step, operator.op) == (step, "+".join(each["op"] for each in group))
            assert operator.kind != "other" and "op_params" not in operator.arguments
            own = [each["at"] for each in group]
            sources = [at for each in group for at in each["src"] if at not in own]
            bases = [base_of(tensors, at) for at in sources]
            if operator.op == "SET_ROWS":
                cache_writes.setdefault(cache := bases.pop()["name"], []).extend(operator.outputs)
                assert (operator.inputs[-1].name, operator.inputs[-1].written_as) == (cache, 0)
            assert len(operator.inputs) == len(bases) + (operator.op == "SET_ROWS")
            for given, base in zip(operator.inputs, bases):
                assert bool(given.is_weight) == (base["name"] in weights)
                if given.is_weight:
                    assert (given.name, given.producers) == (base["name"], ())
                    assert given.max == weights[given.name].max()
                    assert np.array_equal(run.kept(given), weights[given.name])
                elif base["name"] in cache_writes:
                    assert sorted(given.producers) == cache_writes[base["name"]]
                elif base["op"] == "NONE":
                    (fed,) = (records[seq] for seq in given.producers)
                    assert (fed.op, fed.step, fed.name) == ("input", step, base["name"] or "input")
                else:
                    assert given.producers == made[base["at"]], (operator, base)
            made[own[-1]] = operator.outputs
            arguments, node = operator.arguments, group[0]
            if node["op"] == "RMS_NORM":
                assert [arguments["eps"]] == floats(node, 0, 1) == [pytest.approx(1e-5)]
            if node["op"] in ("SOFT_MAX", "FLASH_ATTN_EXT"):
                assert [arguments["scale"]] == floats(node, 0, 1) == [pytest.approx(32**-0.5)]
            if node["op"] == "ROPE":
                assert (arguments["n_dims"], arguments["freq_base"], arguments["n_ctx_orig"]) == (
                    32,
                    10000,
                    256,
                )
    assert next(operators, None) is None and len(cache_writes) == 4
    results = [records[seq] for seq in sorted(run.graph.step_outputs)]
    assert [each.step for each in results if each.name == "result_output"] == [0, 1]


def test_the_header_of_a_checkout_is_found(tmp_path):
    include = tmp_path / "ggml" / "include"
    include.mkdir(parents=True)
    (include / "ggml.h").touch()
    library = SimpleNamespace(path=tmp_path / "build" / "bin" / "libggml-base.so")
    assert ggml.SCHEMA.include_folder(library) == include


def test_arguments_and_edges_in_a_build_without_headers(tmp_path, build, llama):
    libraries = tmp_path / "build" / "bin"
    libraries.mkdir(parents=True)
    for name in ("base", "cpu"):
        shutil.copy(need_dependency("llama") / "lib" / f"libggml-{name}.so.0", libraries)
    preloaded = f"LD_PRELOAD={libraries}/libggml-base.so.0 {libraries}/libggml-cpu.so.0"
    program = ["env", preloaded, f"LD_LIBRARY_PATH={need_dependency('llama')}/lib"]
    run, _ = record(tmp_path, [*program, build("ggml_operators.cc", "-g0", *llama)], "--inputs")
    assert run.complete, run.gaps
    names = {each.seq: f"{each.name}@{each.step}" for each in run}
    found = {names[each.outputs[0]].removesuffix("@1"): each for each in run.graph if each.step == 1}

    def producers(name):
        return [sorted(names[seq] for seq in each.producers) for each in found[name].inputs]

    assert producers("product") == [[], ["x@1"]]
    assert producers("normal") == [["scaled@1"]]  # which wrote in place
    assert producers("stored") == [["turned@1"], []]
    changed = {name: [each.written_as for each in operator.inputs] for name, operator in found.items()}
    assert {name: slots for name, slots in changed.items() if 0 in slots} == {
        "scaled": [0],
        "stored": [None, 0],
    }
    assert (found["stored"].inputs[1].name, found["stored"].inputs[1].is_unread) == ("cache", True)
    assert producers("scores") == [["stored@0", "stored@1"], ["normal@1"]]
    assert producers("moved") == [["soft@1"]] and producers("aside") == [["soft@1"]] * 2
    assert sorted(names[seq] for seq in run.graph.step_outputs) == ["result@0", "result@1"]
    assert producers("result") == [["pooled@1"]]  # of which it is a view
    assert [(each.name, each.place) for each in run.graph.results] == [("result", 0)] * 2
    rope = {"n_dims": 8, "mode": 2, "n_ctx_orig": 77, "freq_base": 500, "freq_scale": 0.5, "ext_factor": 0.25}
    rope.update(attn_factor=1.5, beta_fast=32, beta_slow=2, sections=[0] * 4, n_offs=0)
    expected = {
        "scaled": ("elementwise", {"s": 0.5, "b": 0.25}),
        "normal": ("normalization", {"eps": 0.125}),
        "turned": ("rope", {**rope, "src0_views": [{"op": "RESHAPE"}]}),
        "stored": ("cast", {"src1_views": [{"op": "VIEW", "offset": 256}]}),
        "soft": ("softmax", {"scale": 0.75, "max_bias": 0}),
        "moved": ("copy", {"src0_views": [{"op": "PERMUTE", "axes": [1, 0, 2, 3]}]}),
        "smooth": ("activation", {"unary_op": "GELU"}),
        "gated": ("activation", {"glu_op": "SWIGLU", "swapped": True}),
        "pooled": ("pooling", {"op": 1, "k0": 1, "k1": 3, "s0": 1, "s1": 2, "p0": 0, "p1": 1}),
        "aside": ("rearrange", {"dim": 1}),
    }
    assert {name: (found[name].kind, found[name].arguments) for name in expected} == expected
    rounded = {each.name: each.rounds_to for each in run if each.rounds_to}
    assert rounded == {"product": "int8", "scores": "float16", "smooth": "float16"}
    assert found["product"].inputs[0].is_weight and not found["turned"].inputs[1].is_weight
    assert_same_bits(run.load("weights"), tmp_path / "expected_weights.npy")
