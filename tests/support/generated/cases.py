"""One damaged input, and what every command owes it."""

import contextlib
import importlib
import io
import json
import os
import shutil
from pathlib import Path
from random import Random

from dbgext.api.opening import readers
from dbgext.cli.diff import parse_tolerance
from dbgext.cli.main import main
from dbgext.debugger.commands.break_seq import parse_plan
from dbgext.debugger.commands.operands import parse_tensor
from dbgext.debugger.commands.trace_options import add_trace_flags, attach_view_flags
from dbgext.debugger.commands.words import Parser, split_words
from dbgext.runs.dump import parse_shape
from dbgext.support.errors import DbgextError
from dbgext.tensor.layouts import with_layout
from dbgext.tensor.view import TensorView

from .damage import damage, damaged_text
from .limits import limited
from .samples import SAMPLES, VALUES


def run_command(command):
    """The exit status and the message, of a command that kept to the limits and printed only text."""
    importlib.import_module(f"dbgext.cli.{command.split()[0]}")  # imports are not the parser's time
    readers()
    out, err = io.StringIO(), io.StringIO()
    with limited(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(command.split())
    out, err = out.getvalue(), err.getvalue()
    assert "internal error" not in err and "out of memory" not in err, err
    assert (out + err).replace("\n", "").isprintable(), "a control character was printed"
    if status == 2 and not command.startswith("bisect"):
        assert err.count("\n") == 1 and len(err) < 1100, "the refusal is not one short line"
    elif "--json" in command:
        json.loads(out)
    return status, err


def _fresh_copy():
    for path in set(Path().iterdir()) - {Path("good"), Path("sound")}:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    shutil.copytree("sound", "bad")


def write_sample(name):
    """Into the current folder. The two sides differ, so that a diff has something to explain."""
    write, _, commands = SAMPLES[name]
    for folder, values in (("good", VALUES), ("sound", VALUES * 2)):
        os.mkdir(folder)
        os.chdir(folder)
        write(values)
        os.chdir("..")
    _fresh_copy()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        # This also keeps imports out of the time limit.
        statuses = [main(command.split()) for command in commands]
    assert statuses[0] != 2


def try_file(name, seed):
    _, pattern, commands = SAMPLES[name]
    random = Random(f"{name} {seed}")
    _fresh_copy()
    done = damage(random, random.choice(sorted(Path("bad").glob(pattern))))
    command = random.choice(commands)
    try:
        run_command(command)
    except BaseException:
        print(f"{name}, seed {seed}: {done}; dbgext {command}")
        raise


def _trace_flags(text):
    parser = Parser("tensor-trace")
    add_trace_flags(parser)
    parser.parse(attach_view_flags(split_words(text)))


TEXTS = {
    "words": (split_words, """f(a, "b c")[1] 'it\\'s' --name="x y" """),
    "tensor": (
        parse_tensor,
        "p->x --shape 2x3 --strides=[-4, n] --slice 0,...,2:5:1 --scale 0.5 --dtype f32",
    ),
    "trace": (_trace_flags, "--step 2:5 --depth 1 --max-ops 9 --budget 1.5G --in x --shape 3,4 -o 'a b'"),
    "sequence": (parse_plan, "--times 2 file.cc:58 x3 if n > 2 then return do print n; continue"),
    "layout": (lambda tag: with_layout(TensorView(1, (2, 3, 4, 5), "f32"), tag).byte_range(), "OIhw8i16o2i"),
    "shape": (parse_shape, "[64, 3 x 7,-1]"),
    "tolerance": (parse_tolerance, "soft*:atol=1e-3,rtol=0.01"),
}


def try_text(name, seed):
    parse, text = TEXTS[name]
    random = Random(f"{name} {seed}")
    for _ in range(random.randint(1, 2)):
        text = damaged_text(random, text, random.choice((8000, 60_000)))
    try:
        with limited(), contextlib.suppress(DbgextError):
            parse(text)
    except BaseException:
        print(f"{name}, seed {seed}: {text[:200]!r}")
        raise
