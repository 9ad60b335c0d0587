import itertools
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import DBGEXT, PROGRAMS, ROOT, TIMEOUT, dbgext, need_debugger, need_package, need_program
from shell import shell_fixture  # noqa: F401

from dbgext import open_run
from dbgext.analyses.bisect.culprits import find_culprits

NAMES = [f"p{number}" for number in range(64)]
EIGHT = ",".join(NAMES[:8])
LAYERS = ["--at", "layer", "--name", "name", "--out", "out"]


def search(verdict_of, names=NAMES):
    trials = []

    def judge(enabled):
        trials.append(enabled)
        return verdict_of(set(enabled))

    return find_culprits(names, judge), len(trials)


def bad_with(*guilty):
    return lambda enabled: "bad" if enabled >= set(guilty) else "good"


def script(body):
    """A program that logs its list, and in which `on NAME` tells whether that is in it."""
    return [
        "--",
        "sh",
        "-c",
        f'l=$1; echo "$l" >> calls; on() {{ case ,$l, in *,$1,*) ;; *) false;; esac; }}; {body}',
        "sh",
        "{}",
    ]


def bisect(folder, *words, **options):
    done = dbgext("bisect", "--json", *words, cwd=folder, **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def calls(folder):
    return (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize(("size", "most"), [(1, 15), (2, 25)])
def test_every_culprit_and_pair_among_64_is_found_in_few_trials(size, most):
    for guilty in itertools.combinations(NAMES, size):
        finding, trials = search(bad_with(*guilty))
        assert (finding.verdict, finding.culprits, finding.notes) == ("found", guilty, [])
        assert trials <= most


def test_the_set_is_minimal_even_where_candidates_mend_each_other():
    for seed in range(200):
        draw = random.Random(seed)
        subsets = [frozenset(each) for size in range(7) for each in itertools.combinations(NAMES[:6], size)]
        table = {each: draw.choice(["good", "bad"]) for each in subsets}
        table.update({subsets[0]: "good", subsets[-1]: "bad"})
        guilty = frozenset(search(lambda on, table=table: table[frozenset(on)], NAMES[:6])[0].culprits)
        assert table[guilty] == "bad" and all(table[guilty - {name}] == "good" for name in guilty)


def test_a_second_fault_is_mentioned():
    finding, _ = search(lambda enabled: "bad" if enabled & {"p7", "p50"} else "good")
    assert finding.culprits == ("p7",) and "second fault" in finding.notes[0]


@pytest.mark.parametrize("skipped_sizes", [{1}, {32, 16, 48}, set(range(10, 50))])
def test_skipped_trials_are_stepped_around(skipped_sizes):
    finding, _ = search(lambda on: "skip" if len(on) in skipped_sizes else bad_with("p20")(on))
    assert finding.culprits == ("p20",)


def test_skips_that_hide_the_answer_blame_nothing():
    finding, _ = search(lambda on: "skip" if len(on & {"p3", "p4"}) == 1 else bad_with("p4")(on))
    assert (finding.verdict, finding.culprits) == ("inconclusive", ())
    assert finding.problem.endswith("p3, p4")


def test_a_coin_toss_is_hardly_ever_given_a_culprit():
    draw = random.Random(0)
    verdicts = [search(lambda _: draw.choice(["good", "bad"]))[0].verdict for _ in range(1000)]
    # One in four passes both ends, and one in 32 of those the repeats: eight are expected.
    assert verdicts.count("found") <= 16 and verdicts.count("flaky") > 600


def test_a_pair_is_found_through_the_arguments(tmp_path):
    status, found = bisect(tmp_path, "--candidates", ",".join(NAMES), *script("! (on p9 && on p41)"))
    assert (status, found["culprits"], found["runs"]) == (0, ["p9", "p41"], len(calls(tmp_path)))
    assert calls(tmp_path)[:2] == ["", ",".join(NAMES)]
    assert all((tmp_path / trial["log"]).exists() for trial in found["trials"])


def test_disabled_candidates_from_a_file_go_through_a_variable(tmp_path):
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbf# passes\r\nfold\r\n\r\nfuse  # new\r\nprune\r\n")
    program = [
        "sh",
        "-c",
        'echo "$OFF" >> calls; case $OFF in *fuse*) ;; *) echo fusing; kill -SEGV $$;; esac',
    ]
    done = dbgext(
        "bisect", "--candidates", "list", "--disabled", "--env", "OFF", "--", *program, cwd=tmp_path
    )
    assert done.returncode == 0 and done.stdout.startswith("found: fuse\n") and "signal 11" in done.stdout
    assert calls(tmp_path)[:2] == ["fold,fuse,prune", ""]
    assert "its log ends: fusing" in done.stdout


@pytest.mark.parametrize(
    ("body", "status", "verdict"),
    [
        ("true", 1, "none"),
        ("false", 2, "inconclusive"),
        ("if on p0; then exit 125; fi", 2, "inconclusive"),
        ("[ $(($(wc -l < calls) % 2)) = 1 ]", 2, "flaky"),
    ],
)
def test_nothing_is_blamed_without_reason(tmp_path, body, status, verdict):
    actual, found = bisect(tmp_path, "--candidates", EIGHT, *script(body))
    assert (actual, found["verdict"], found["culprits"]) == (status, verdict, [])


def test_a_trial_that_hangs_is_bad_and_is_ended_with_its_children(tmp_path):
    body = "if [ $(wc -l < calls) = 2 ]; then sleep 100 & echo $! > child; wait; fi; ! on p1"
    _, found = bisect(tmp_path, "--candidates", "p0,p1", "--timeout", "2", *script(body))
    assert found["culprits"] == ["p1"] and "another way: ran out of time" in found["notes"][0]
    child = Path("/proc", (tmp_path / "child").read_text().strip(), "stat")
    assert not child.exists() or ") Z " in child.read_text()


@pytest.mark.parametrize(("name", "status"), [("TERM", 130), ("KILL", -signal.SIGKILL)])
def test_an_interrupted_search_resumes_and_a_finished_one_does_not(tmp_path, name, status):
    words = ["--candidates", EIGHT, *script(f"[ $(wc -l < calls) != 4 ] || kill -{name} $PPID; ! on p5")]
    assert dbgext("bisect", *words, cwd=tmp_path).returncode == status
    _, found = bisect(tmp_path, *words)
    assert (found["culprits"], found["folder"]) == (["p5"], "dbgext-bisect-1")
    assert len(calls(tmp_path)) == found["runs"] + 1
    _, again = bisect(tmp_path, *words)
    assert again["folder"] == "dbgext-bisect-2" and len(calls(tmp_path)) == 2 * found["runs"] + 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--candidates a,b -- true", "cannot reach the program"),
        ("--candidates a,b,a -- true {}", "listed 2 times"),
        ("--candidates , -- true {}", "names nothing"),
        ("--candidates absent.txt -- true {}", "no file absent.txt"),
        ("--candidates a --atol 1 -- true {}", "without --reference"),
        ("--candidates a --reference absent -- true {}", "absent"),
        ("--candidates a --timeout 0 -- true {}", "above 0"),
        ("--candidates a -o . -- true {}", "already in use"),
        ("--sweep isa --disabled -- true", "its own variables"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(shell, tmp_path, words, message):
    (tmp_path / "mine").touch()
    status, text = shell("bisect", *words.split())
    assert status == 2 and message in text and text.count("\n") == 1
    assert os.listdir(tmp_path) == ["mine"]


def test_a_planted_pass_is_found_in_a_paddle_predictor(tmp_path):
    need_package("paddle")
    passes = "identity_op_clean_pass,matmul_scale_fuse_pass,fast_sigmoid_pass,matmul_transpose_fuse_pass"
    for pipe in ("ask", "answer"):
        os.mkfifo(tmp_path / pipe)
    with subprocess.Popen([sys.executable, PROGRAMS / "paddle_passes.py", "--serve"], cwd=tmp_path) as server:
        try:
            trial = script('echo "$l" > ask; exit $(cat answer)')
            status, found = bisect(tmp_path, "--candidates", passes, "--timeout", "120", *trial)
        finally:
            server.kill()
    assert (status, found["culprits"]) == (0, ["fast_sigmoid_pass"])
    # Wrong numbers, and not a Python exception.
    assert {trial["reason"] for trial in found["trials"]} == {"exit status 0", "exit status 3"}


def test_trials_are_judged_against_a_reference(tmp_path, build):
    need_debugger("gdb")
    program = build("varying.cc")
    assert dbgext("run", "-o", "good", *LAYERS, "--", program, "none", cwd=tmp_path).returncode == 0
    body = f"if on p1; then exec {program} tail; fi; exec {program} none"
    words = ["--candidates", "p0,p1", "--reference", "good", *LAYERS, *script(body)]
    status, found = bisect(tmp_path, *words, env={"OMP_NUM_THREADS": "3"})
    assert (status, found["culprits"], found["first"]["op"]) == (0, ["p1"], "mix")
    (kept,) = (tmp_path / found["folder"]).glob("*.run")
    assert not open_run(kept).load("mix")[-64:].any()


def test_the_thread_sweep_finds_the_count_that_drops_rows(tmp_path, build):
    need_debugger("gdb")
    one_cpu = {min(os.sched_getaffinity(0))}
    words = ["--sweep", "threads", *LAYERS, "--", build("varying.cc"), "tail"]
    status, found = bisect(tmp_path, *words, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
    assert (status, found["culprits"], found["first"]["op"]) == (0, ["OMP_NUM_THREADS=3"], "mix")


def test_a_sweep_blames_no_setting_for_what_varies_by_itself(tmp_path, build):
    need_debugger("gdb")
    status, found = bisect(tmp_path, "--sweep", "threads", *LAYERS, "--", build("varying.cc"), "clock")
    assert (status, found["verdict"], found["culprits"]) == (2, "flaky", [])


def test_the_isa_sweep_finds_the_caps_under_which_onednn_saturates(tmp_path, build, onednn3):
    need_debugger("gdb")
    if "avx2" not in (cpu := Path("/proc/cpuinfo").read_text()):
        pytest.skip("the caps are those of x86")
    program = [build("../../evaluation/faults/programs/onednn_convolutions.cc", *onednn3), "1", "int8"]
    subprocess.run(program, cwd=tmp_path, check=True)
    np.savez(tmp_path / "exact.npz", sums=np.load(tmp_path / "expected_sums.npy"))
    has_vnni = "vnni" in cpu  # without it, the baseline saturates too
    _, found = bisect(
        tmp_path, "--sweep", "isa", *([] if has_vnni else ["--reference", "exact.npz"]), "--", *program
    )
    trials = {trial["enabled"][0].partition("=")[2]: trial for trial in found["trials"] if trial["enabled"]}
    assert trials["AVX2"]["first"]["op"] == "convolution"
    assert trials["AVX2"]["first"]["cause"] == "saturation"
    if has_vnni:
        assert "ONEDNN_MAX_CPU_ISA=AVX2" in found["culprits"]
        assert {trial["verdict"] for cap, trial in trials.items() if "VNNI" in cap} == {"good"}


def test_the_manuals_recipe_finds_a_commit_and_skips_a_broken_one(tmp_path, build):
    need_debugger("gdb"), need_program("git"), need_program("make")
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "bisect.md").read_text(), re.DOTALL)[1]
    prelude = f'dbgext() {{ {shlex.join(DBGEXT)} "$@"; }}\n'
    flags = shlex.join(LAYERS)
    (tmp_path / "judge.sh").write_text(prelude + recipe.replace("--overwrite", f"--overwrite {flags}"))
    history = f"""{prelude}
        git init -q checkout && cd checkout
        git config user.name test && git config user.email test@localhost
        commit() {{
            printf '#!/bin/sh\\n%s\\n' "$2" > infer; chmod +x infer
            git add .; git commit -qm "$1" --allow-empty
        }}
        echo 'all:' > Makefile
        commit first "exec $1 none"; dbgext run -o ../good {flags} -- ./infer
        commit harmless "exec $1 none"; commit empty true; commit mended "exec $1 none"
        commit guilty "exec $1 tail"; commit later "exec $1 tail"
        git bisect start HEAD HEAD~5; git bisect run sh ../judge.sh; git bisect log
    """
    done = subprocess.run(
        ["sh", "-ec", history, "sh", build("varying.cc")],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "3", "PYTHONPATH": str(ROOT), "GIT_CONFIG_GLOBAL": os.devnull},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert re.search(r"# first \S*bad\S* commit: \S+ guilty", done.stdout), done.stdout + done.stderr
    assert re.search(r"# skip: \S+ empty", done.stdout)
