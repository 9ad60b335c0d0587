"""Whatever a parser is given, it answers or refuses in one line, within generated/limits.py."""

import json
import os
import shutil
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import pytest
from generated.cases import TEXTS, run_command, try_file, try_text, write_sample
from generated.damage import STAND_INS, VALUES, damage
from generated.limits import limited
from generated.samples import SAMPLES

from dbgext import open_run
from dbgext.support.files import cache_folder, cached_json

LONG = 100_000
CHECK = "[GAS-0] [L-0] a_forward tensor[0]: dtype=float32 shape=(1) min=1 max=1 mean=1 [1] [NaN:0 Inf:0]"
NODE = "%0(x) = Add()\n# Fullname with scope: (Default/Add-op9)\n"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DBGEXT_TRACEBACK", raising=False)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files(name):
    write_sample(name)
    for seed in range(25):
        try_file(name, seed)


@pytest.mark.parametrize("name", TEXTS)
def test_damaged_arguments(name):
    for seed in range(100):
        try_text(name, seed)


def test_every_key_of_a_record_takes_every_kind_of_value():
    write_sample("manifest")
    record = json.loads(Path("bad/x/manifest.jsonl").read_text().splitlines()[1])
    for key in record:
        line = json.dumps({**record, key: "@@"}) + "\n"
        Path("bad/x/manifest.jsonl").write_text("".join(line.replace('"@@"', value) for value in VALUES))
        for command in ("show bad/x --json", "diff bad/x good/x"):
            run_command(command)


@pytest.mark.parametrize("kind", STAND_INS)
def test_things_in_place_of_a_file(kind):
    write_sample("manifest")
    for name in ("a.npy", "a.npz", "a.safetensors", "a.txt", "a.linear.hex", "precision_check_rank_0.log"):
        STAND_INS[kind](Path(name))
        assert kind in ("an empty file", "a link to its folder") or run_command(f"show {name}")[0] == 2
    for command in ("diff bad/x good/x --map a.txt", "quant good/x --scales a.txt"):
        assert run_command(command)[0] == 2
    for name in ("manifest.jsonl", "run.json"):
        shutil.copytree("good/x", name)
        Path(name, name).unlink()
        STAND_INS[kind](Path(name, name))
        assert run_command(f"diff {name} good/x")[0] != 0


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "{0 <repeats 80000000 times>}", "repeats too many"),
        ("a.txt", "{" * LONG + "1" + "}" * LONG, "limit on rank"),
        ("a.txt", "1" * LONG + "x", "not a number"),
        ("a.txt", "1" + "," * LONG + "\n" * LONG + "x<", "not a number"),
        ("a.txt", "$1 = std::" * (LONG // 10), "not a number"),
        ("a.log", "onednn_verbose,exec,cpu,a,b,c,d,e,f," + "1" * LONG + "x", "cut short or damaged"),
        ("a_output0_1_caffe.linear.float", "1e99", "float32 cannot hold"),
        (f"a_output0{'_1' * 70}_caffe.linear.float", "1", "rank 70 is above the limit"),
    ],
    ids=range(8),
)
def test_what_took_long_or_overflowed_is_refused(name, text, cause):
    Path(name).write_text(text)
    status, message = run_command(f"show {name}")
    assert status == 2 and cause in message


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" a_forward", " " * 3900 + "x"),
        ("max=1", "max=1e999"),
        ("(1)", f"({'9' * 400})"),
        ("[0]", f"[{'9' * 400}]"),
    ],
    ids=range(4),
)
def test_a_strange_line_of_a_log_is_a_gap(old, new):
    Path("a.log").write_text(f"{CHECK}\n{CHECK.replace(old, new)}")
    assert run_command("show a.log --json")[0] == 0
    assert open_run("a.log").gaps == ["line 2 of a.log is cut short or damaged"]


@pytest.mark.parametrize(
    "line", [": " + " " * LONG + "x", "# In file " + "a:1/" * LONG, ": (" + ") -> (" * LONG], ids=range(3)
)
def test_long_lines_of_a_graph(line):
    Path("a.ir").write_text(f"{NODE}# In file a.py:3/x/\n{line}")
    assert run_command("where op9 --graph-path a.ir")[0] == 0


@pytest.mark.parametrize(
    ("method", "claimed", "cause"),
    [(zipfile.ZIP_BZIP2, None, "not compressed as NumPy"), (zipfile.ZIP_DEFLATED, 1 << 38, "damaged")],
)
def test_an_archive_cannot_expand_without_bound(method, claimed, cause):
    with zipfile.ZipFile("a.npz", "w", method) as archive:
        with archive.open("a.npy", "w") as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": ((claimed or 1 << 20) - 128,)}
            np.lib.format.write_array_header_1_0(member, header)
            member.write(bytes((1 << 20) - 128))
        archive.getinfo("a.npy").file_size = claimed or 1 << 20
    status, message = run_command("show a.npz")
    assert status == 2 and cause in message


def test_a_record_that_contradicts_its_file_is_refused():
    write_sample("manifest")
    manifest = Path("bad/x/manifest.jsonl")
    manifest.write_text(manifest.read_text().replace("float32", "int8"))
    run_command("quant good/x bad/x")
    assert "its record says int8" in run_command("diff bad/x good/x")[1]


def test_an_empty_log_is_not_a_complete_run():
    Path("precision_check_rank_0.log").touch()
    assert not open_run("precision_check_rank_0.log").complete


def test_a_mapping_may_come_through_a_pipe():
    write_sample("mapping")
    taken, given = os.pipe()
    with open(taken) as _, open(given, "w") as pipe:
        pipe.write("a,a\n")
        pipe.close()
        assert run_command(f"diff good/x good/x --map /dev/fd/{taken}")[0] == 0


def test_a_damaged_journal_is_replayed_or_passed_over(tmp_path, monkeypatch):
    command = "bisect --candidates a,b --json -- test {} = a"
    for seed in range(30):
        os.mkdir(tmp_path / str(seed))
        monkeypatch.chdir(tmp_path / str(seed))
        run_command(command)
        journal = Path("dbgext-bisect-1/trials.json")
        journal.write_text(journal.read_text().replace('"finished": true', '"finished": false'))
        damage(Random(seed), journal)
        run_command(command)


def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    for seed in range(60):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(seed)))
        for make in (lambda: {"offset": 16}, pytest.fail):
            assert cached_json("a.bin", make) == {"offset": 16}
        damage(Random(seed), cache_folder() / "a.bin")
        with limited():
            assert cached_json("a.bin", lambda: {"offset": 16}) == {"offset": 16}
