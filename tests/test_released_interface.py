"""Later releases may add to the released interface, but never remove or change any of it.

Each function here observes one section of data/released-interface.json, only in the ways that a user can.
An entry there is a string of facts, separated by spaces, and each fact must still be observed:

    --flag  --flag=  --flag=a  -o>--output   a switch; takes a value; one of its choices; another spelling
    pairs[]{op,seq}                          keys of the JSON objects at that path
    0:path  *atol=None  needs(path)          a positional parameter; a named one; all that are required

Add to the file at a release. Never regenerate it to make a test pass.
"""

import contextlib
import inspect
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dbgext

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data" / "released-interface.json"
FLAG = r"(?<![\w-])--?[a-z][\w-]*"
PROGRAM = """
void root(float* x, float* y) { for (int i = 0; i < 4; i++) y[i] = __builtin_sqrtf(x[i]); }
int main() { float x[4] = {1, 4, -1, 9}, y[4] = {}; root(x, y); return 3; }
"""


def need(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return program


def shell(line):
    """The status and output of `python -m dbgext`, run in this process for speed."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    argv = mock.patch.object(sys, "argv", ["dbgext", *line.split()])
    with argv, contextlib.redirect_stdout(output), pytest.raises(SystemExit) as ended:
        runpy.run_module("dbgext", run_name="__main__")
    return ended.value.code or 0, output.buffer.getvalue().decode()


def spawn(*words):
    """The same in a new process, for commands that start programs."""
    command = [sys.executable, "-m", "dbgext", *words]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, timeout=120
    )
    return done.returncode, done.stdout


def keys(value, path=""):
    if isinstance(value, list):
        return set().union(*(keys(item, f"{path}[]") for item in value))
    if not isinstance(value, dict):
        return set()
    paths = {f"{path}.{key}".lstrip("."): item for key, item in value.items()}
    return set(paths).union(*(keys(item, inner) for inner, item in paths.items()))


def folder_keys(folder):
    records = map(json.loads, Path(folder, "manifest.jsonl").read_text().splitlines())
    return {
        "manifest.jsonl": set().union(*map(keys, records)),
        "run.json": keys(json.loads(Path(folder, "run.json").read_text())),
    }


def parameters(function):
    facts, required = set(), []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            required.append(name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.add(f"{place}:{name}")
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            facts.add(f"*{name}" if name in required else f"*{name}={parameter.default!r}")
    return facts | {f"needs({','.join(required)})"}


def write_runs():
    x = np.random.default_rng(0).normal(size=(1, 3, 16, 16)).astype("f4")
    runs = {
        "good": {"image": x, "conv": x * x, "relu": abs(x)},
        "bad": {"image": x, "conv": x * x * 2, "extra": np.arange(5), "relu": abs(x) * 2},
        "nan": {"image": x, "log": np.where(x > 0, x, np.where(x > -1, np.nan, -np.inf))},
        "job/rank_0": {"image": x},
        "int8": {"image": np.clip(np.round(x / 0.002), -128, 127).astype("i1")},
    }
    for folder, tensors in runs.items():
        threads = {"good": "1", "bad": "2"}.get(folder)
        info = {"environment": {"settings": {"OMP_NUM_THREADS": threads}}} if threads else None
        with dbgext.RunWriter(folder, hashes=True, info=info) as run:
            for name, values in tensors.items():
                run.add(name, values, scope="net", source="net.py:1")
    Path("net.py").write_text("y = conv(x)\n")
    np.save("a.npy", x)
    np.save("b.npy", x * 2)
    np.save("even.npy", np.linspace(-1, 1, 999, dtype="f4"))


def shell_commands():
    commands = re.findall(r"^  ([a-z][\w-]*)  ", shell("--help")[1], re.M)
    found = {"dbgext": set(commands)}
    for command in set(commands) - {"gdb", "lldb", "cuda-gdb"}:  # their flags are the debugger's
        status, text = shell(f"{command} --help")
        assert status == 0
        facts = found[command] = set()
        for choices in re.findall(r"^  \{(\S+)\}", text, re.M):
            facts.update(choices.split(","))
        for option in re.findall(r"^  (-\S+(?: \S+)*)", text, re.M):
            names = [spelling.split()[0] for spelling in option.split(", ")]
            value = option.split(", ")[-1].partition(" ")[2]
            facts.update(name + ("=" if value else "") for name in names)
            facts.update(f"{name}>{other}" for name in names for other in names if name != other)
            if choices := re.match(r"\{(\S+)\}", value):
                facts.update(f"{name}={choice}" for name in names for choice in choices[1].split(","))
    return found


def debugger_commands():
    def ask(questions):
        words = [word for question in questions for word in ("-ex", r"echo @@@\n", "-ex", question)]
        return spawn(need("gdb"), "-nx", "-batch", *words)[1].split("@@@\n")[1:]

    functions, *names = ask(["help function", "complete tensor-", "complete fpe-", "complete break-s"])
    commands = "".join(names).split()
    found = {"functions": {f"${name}" for name in re.findall(r"^function (tensor_\w+)", functions, re.M)}}
    answers = ask(f"{verb} {command} " for command in commands for verb in ("help", "complete"))
    for command, text, completions in zip(commands, answers[::2], answers[1::2]):
        found[command] = {
            *re.findall(FLAG, text),
            *(f"{flag}=" for flag in re.findall(rf"({FLAG}) (?:[A-Z\d]|\w+\||f32|nhwc)", text)),
            *(line.split()[-1] for line in completions.splitlines()),
        }
    return found


def outputs():
    write_runs()
    found = {f"RunWriter's {name}": facts for name, facts in folder_keys("nan").items()}
    lines = (
        "diff bad good", "diff good good", "diff b.npy a.npy", "show good", "show nan", "show job",
        "show a.npy", "quant even.npy", "quant good int8",
    )  # fmt: skip
    results = {line: shell(f"{line} --json") for line in lines}
    for name, script in {"found": '[ "${0#*b}" = "$0" ]', "none": "true"}.items():
        words = ("bisect", "--json", "--candidates", "a,b", "--", "sh", "-c", script, "{}")
        results[f"bisect, {name}"] = spawn(*words)
    for line, (status, text) in results.items():
        document = json.loads(text)
        found[line] = {f"exit={status}", f"verdict={document.get('verdict')}", *keys(document)}
    return found


def exit_statuses():
    write_runs()
    lines = (
        "--help", "no-such-command", "init gdb", "show good", "show absent", "diff good good",
        "diff bad good", "diff absent good", "diff --no-such-flag", "where conv --graph-path good",
        "where absent --graph-path good", "where", "quant even.npy", "quant good int8", "quant absent",
        "export absent good -o other", "bisect", "repeat", "run",
    )  # fmt: skip
    found = {line: {str(shell(line)[0])} for line in lines}
    interrupted = spawn("bisect", "--candidates", "a", "--", "sh", "-c", "kill -INT $PPID; sleep 5", "{}")
    return {**found, "an interrupt": {str(interrupted[0])}}


def causes():
    x = np.random.default_rng(0).normal(size=(1, 3, 16, 16)).astype("f4")
    noise = np.random.default_rng(1).normal(size=x.shape).astype("f4")
    last_column = np.arange(16) == 15
    faults = {
        "NaNs": np.where(last_column, np.float32("nan"), x),
        "transposed": x.swapaxes(2, 3),
        "BGR": x[:, ::-1],
        "doubled": x * 2,
        "clipped": x.clip(-1, 1),
        "zeros in a column": x * ~last_column,
        "noise in a column": x + noise * last_column,
        "rounded": x.astype("f2").astype("f4"),
        "cropped": x[:, :, :5],
        "unrelated": noise,
    }
    np.save("reference.npy", x)
    found = {}
    for fault, values in faults.items():
        np.save("actual.npy", values)
        found[fault] = {json.loads(shell("diff actual.npy reference.npy --json")[1])["first"]["cause"]}
    return found


def traced_run():
    Path("root.cc").write_text(PROGRAM)
    subprocess.run([need("g++"), "-g", "root.cc", "-o", "root"], check=True)
    run = f"run --debugger {need('gdb')} --at root --hash --inputs".split()
    run += ["--in", "x[0]@4", "--out", "y[0]@4"]
    plain = spawn(*run, "-o", "plain", "--", "./root")[0]
    finding = spawn(*run, "-o", "scan", "--stop-on", "nan", "--", "./root")[0]
    statuses = {f"program={plain}", f"finding={finding}"}
    statuses.add(f"export={shell('export plain plain --op root -o case')[0]}")
    return {
        **folder_keys("scan"),
        "exit": statuses,
        "show scan": keys(json.loads(shell("show scan --json")[1])),
        "export's files": set(os.listdir("case")),
        "operator.json": keys(json.loads(Path("case/operator.json").read_text())),
    }


def python_names():
    write_runs()
    found = {"dbgext": {name for name in dbgext.__all__ if hasattr(dbgext, name)}}
    found.update({f"{name}()": parameters(getattr(dbgext, name)) for name in dbgext.__all__})
    # These two may show only *args, so they are called.
    unset = dict.fromkeys(("atol", "rtol", "cosine", "tolerances", "mapping"))
    assert dbgext.compare(actual="good", reference="good", **unset).same
    assert callable(dbgext.adapter("Released", "AlsoReleased"))
    del found["adapter()"], found["compare()"]
    run, result = dbgext.open_run("good"), dbgext.compare("bad", "good")
    with dbgext.RunWriter("new") as writer:
        objects = {
            "RunWriter": writer,
            "TensorView": dbgext.TensorView(4096, (2, 3), "f32"),
            "run": run,
            "record": next(iter(run)),
            "added record": writer.add("x", [1.0]),
            "result": result,
            "pair": result.first,
        }
    for label, thing in objects.items():
        found[label] = set(dir(thing))
        for name in dir(thing):
            if not name.startswith("_") and inspect.isfunction(getattr(type(thing), name, None)):
                found[f"{label}.{name}()"] = parameters(getattr(thing, name))
    return found


SECTIONS = (shell_commands, debugger_commands, outputs, exit_statuses, causes, traced_run, python_names)


def facts_in(entry):
    for word in (entry if isinstance(entry, str) else " ".join(entry)).split():
        if group := re.fullmatch(r"(.*)\{(.*)\}", word):
            yield from (f"{group[1]}.{key}" for key in group[2].split(","))
        else:
            yield word


@pytest.mark.parametrize("observe", SECTIONS, ids=lambda observe: observe.__name__)
def test_nothing_released_is_removed_or_changed(observe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("NO_COLOR", "1")
    released, today = json.loads(DATA.read_text())[observe.__name__], observe()
    lost = {name: sorted(set(facts_in(entry)) - today.get(name, set())) for name, entry in released.items()}
    assert {name: facts for name, facts in lost.items() if facts} == {}
