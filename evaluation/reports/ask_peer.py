"""`ask_peer.py PEER PROGRAM CASE COMMAND` ends by printing the first operator that the peer flags."""

import csv
import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np

peer, program, name, command = sys.argv[1:]
cases = importlib.import_module(program)


def build(bad):
    if program == "onnx_runtime":
        cases.driver.start_again()
    else:
        cases.torch.manual_seed(0)
    return getattr(cases, name)(bad)


def msprobe():
    """Dumps every call's tensors, and takes the first NaN, or the first row that its comparison flags."""
    from msprobe.msprobe import main
    from msprobe.pytorch import PrecisionDebugger

    shutil.rmtree("msprobe", ignore_errors=True)
    probe = PrecisionDebugger(task="tensor", dump_path="msprobe", level="L1")
    for bad in (False, True):
        run = build(bad)
        probe.start()
        run()
        probe.stop()
        probe.step()
    good, bad = (next(Path("msprobe", step).rglob("dump.json")) for step in ("step0", "step1"))
    if command == "nan":
        calls = json.loads(bad.read_text())["data"]
        return next((call for call in calls if "nan" in str(calls[call].get("output")).lower()), "no NaN")
    sys.argv = ["msprobe", "compare", "-tp", str(bad), "-gp", str(good), "-o", "msprobe/compared"]
    main()
    with next(Path("msprobe/compared").glob("*.csv")).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    flagged = (row for row in rows if row["Result"].lower() in ("error", "warning"))
    return next(
        (f"{row['NPU Name']}: {row['Result']}" for row in flagged), f"none of {len(rows)} rows is flagged"
    )


def debug_mode():
    """Takes the first NaN hash, or the first mismatch of hashes that is more than rounding."""
    from torch.utils._debug_mode import DebugMode, _get_call_name

    logs = []
    for bad in (False, True):
        run = build(bad)
        with DebugMode() as mode, DebugMode.log_tensor_hashes():
            run()
        logs.append(mode.logs)
    if command == "nan":
        return next((_get_call_name(call) for call in logs[1] if "nan" in str(call.log)), "no NaN")
    rounding = 1e-2 if program == "eager" else 1e-5  # these eager cases are in bfloat16
    mismatches = DebugMode.check_hash_mismatches(*logs)
    return next((each["call"] for each in mismatches if each["rel_diff"] > rounding), "no mismatch")


def onnx_diagnostic():
    """Runs the program and its export side by side, and takes the first result that is off by 1e-4."""
    import torch
    from onnx_diagnostic.reference import OnnxruntimeEvaluator
    from onnx_diagnostic.torch_onnx.sbs import run_aligned

    net, x = cases.build(name)
    export = torch.onnx.export(net, (x,), opset_version=18)
    rows = run_aligned(export.exported_program, export.model_proto, OnnxruntimeEvaluator, (x,))
    wrong = (f"{row.onnx_name} ({row.onnx_op_type})" for row in rows if (row.err_abs or 0) > 1e-4)
    return next(wrong, "no mismatch")


def polygraphy():
    """Marks every tensor as an output, and takes the first NaN, or the first that fails its comparison."""
    import onnx
    import onnxruntime
    from polygraphy import constants
    from polygraphy.backend.onnx import modify_outputs
    from polygraphy.backend.onnxrt import OnnxrtRunner
    from polygraphy.comparator import Comparator, RunResults

    results = RunResults()
    for bad in (True, False):
        build(bad)
        model = modify_outputs(onnx.load("model.onnx"), outputs=constants.MARK_ALL)
        options = onnxruntime.SessionOptions()
        if command == "diff" and not bad:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        runner = OnnxrtRunner(onnxruntime.InferenceSession(model.SerializeToString(), options), name=str(bad))
        results.extend(Comparator.run([runner], data_loader=[{"x": np.load("x.npy")}]))
    if command == "nan":
        return next(
            (tensor for tensor, values in results["True"][0].items() if np.isnan(values).any()), "no NaN"
        )
    (compared,) = Comparator.compare_accuracy(results)[0].values()
    return next((tensor for tensor, passed in compared[0].items() if not passed), "no mismatch")


try:
    print(globals()[peer]())
except Exception as error:  # a peer's failure is its answer
    print(f"fails with {type(error).__name__}: {str(error).splitlines()[0]}")
