"""The manual's examples, flags and links."""

import argparse
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, TIMEOUT, need_dependency, need_package, need_release

import dbgext
from dbgext.cli import main
from dbgext.debugger.commands import help
from dbgext.debugger.commands.syntax import COMMANDS

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MANUAL = "\n".join(PAGES.values())
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
SHELL_COMMANDS = [name for name in main._COMMANDS if name not in ("gdb", "lldb", "cuda-gdb")]


def blocks(page, language, sections=()):
    """The code blocks of a page, or of those of its sections."""
    parts = PAGES[ROOT / "docs" / page].split("\n## ")
    text = "\n".join(part for part in parts if not sections or part.partition("\n")[0] in sections)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def examples(text, commands):
    """Indented or prompted lines, apart from synopses."""
    lines = re.findall(rf"^(?: +|\$ |    \$ )((?:{'|'.join(commands)})\b(?!:).*)", text, re.MULTILINE)
    return [
        line for line in lines if not re.search(r"\[-|\[[A-Z]| \| |\b(TENSOR|ACTUAL|FLOAT|STEP|DIR)\b", line)
    ]


def module_and_parser(name):
    module = importlib.import_module(f"dbgext.cli.{main._COMMANDS[name].module}")
    module.configure(parser := argparse.ArgumentParser(allow_abbrev=False))
    return module, parser


def follow(page, folder, fewest_steps, *sections):
    """Runs a page's console blocks, and gives the last process."""
    steps = re.split(r"^\$ ", "".join(blocks(page, "console", sections)), flags=re.MULTILINE)[1:]
    assert len(steps) >= fewest_steps
    for command, *expected in map(str.splitlines, steps):
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=ENVIRONMENT,
            capture_output=True,
            errors="replace",  # a model with random weights prints any byte
            timeout=TIMEOUT,
        )
        assert done.returncode in (0, 1, 66), done.stderr
        for line in expected:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", done.stdout + done.stderr, re.MULTILINE), (
                done.stdout + done.stderr
            )
    return done


def test_the_walk_through_of_check_works_as_printed(tmp_path):
    need_package("torch")
    shutil.copy(ROOT / "examples/pool.py", tmp_path)
    follow("check.md", tmp_path, 3)


def test_the_walk_through_of_training_works_as_printed(tmp_path):
    need_package("torch")
    shutil.copy(ROOT / "examples/train.py", tmp_path)
    follow("training.md", tmp_path, 5)


def test_the_walk_throughs_of_ports_work_as_printed(tmp_path, monkeypatch):
    for package in ("torch", "onnx", "onnxruntime"):
        need_package(package)
    monkeypatch.setitem(ENVIRONMENT, "PATH", f"{ENVIRONMENT['PATH']}:{need_dependency('llama') / 'bin'}")
    for name in ("export.py", "llama.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    follow("porting.md", tmp_path, 14, "An ONNX export", "A llama.cpp conversion")


def test_the_walk_through_of_torch_compile_works_as_printed(tmp_path, monkeypatch):
    need_release("torch", "==2.13.0", "the page shows a bug of that release")
    monkeypatch.setitem(ENVIRONMENT, "TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares it some trial compilations
    shutil.copy(ROOT / "examples/shift.py", tmp_path)
    follow("porting.md", tmp_path, 4, "torch.compile")


def test_the_guide_works_as_printed(tmp_path):
    need_package("onnxruntime")
    shutil.copy(ROOT / "examples/infer.py", tmp_path)
    done = follow("guide.md", tmp_path, 10)
    assert re.search(r"and \d+ more sites in \w+_maximum", done.stderr)  # NumPy's unrolled loop
    sweep = ["dbgext", "bisect", "--sweep", "threads", "--", "python", "infer.py"]
    done = subprocess.run(
        sweep, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.stdout.startswith("inconclusive: these variables do not reach onnxruntime")


@pytest.mark.parametrize("name", SHELL_COMMANDS)
def test_shell_examples_parse_and_every_flag_is_described(name):
    module, parser = module_and_parser(name)
    for line in examples(MANUAL + module.__doc__, [f"dbgext {name}"]):
        command = re.split(r"  +| >", line)[0]  # without a remark or a redirection
        parser.parse_args(getattr(module, "prepare", list)(shlex.split(command)[2:]))
    for action in (each for each in parser._actions[1:] if each.help != argparse.SUPPRESS):
        assert any(re.search(rf"{flag}(?![\w-])", MANUAL) for flag in action.option_strings or [""]), (
            action.dest
        )


def test_debugger_examples_parse(debugger):
    helps = "\n".join(each.prose.rpartition("Examples:")[2] for each in COMMANDS.values())
    lines = list(dict.fromkeys(examples(MANUAL + helps, COMMANDS.keys() - {"dbgext"})))
    assert len(lines) > 30 and help.TENSOR_TYPE.splitlines()[-1].strip() in lines
    off = {"tensor-trace", "fpe-trap", "break-seq"}
    commands = [
        each for line in lines for each in (line, *(f"{name} off" for name in off & {line.split()[0]}))
    ]
    out = debugger.run(None, commands)
    for line in lines:
        assert re.search(
            r"^$|no process|: on|waiting|armed|: off|No such file|does not exist|evaluate 'eps'", out[line]
        ), line


def test_python_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder, name in (("good", "layer1.conv/conv2d"), ("actual", "conv1")):
        with dbgext.RunWriter(folder) as run:
            run.add(name, np.float32([2, 4]), op="conv2d")
    names = {"dbgext": dbgext, "conv": np.multiply, "x": np.float32([1, 2]), "w": np.float32(2)}
    for code in blocks("run-format.md", "python") + blocks("diff.md", "python"):
        exec(code, names)
    assert "layer1.conv/conv2d (2,) 4.0" in capsys.readouterr().out
    assert names["values"].tolist() == [2, 4] and len(names["result"].pairs) == 1


def test_the_reference_has_every_command_and_name():
    names = [*(f"dbgext {name}" for name in main._COMMANDS), *COMMANDS]
    for name in [*names, *(f"dbgext.{name}" for name in dbgext.__all__)]:
        assert f"`{name}`" in PAGES[ROOT / "docs/guide.md"]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[ROOT / "README.md"]
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"
