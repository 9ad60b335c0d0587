"""The generator makes cases with known answers, and the verdict gets a small group of them right."""

import json
import subprocess

from harness import ROOT, need_dependency, need_package


def test_a_group_of_changed_models_is_made_and_scored(tmp_path):
    need_package("torch")
    need_dependency("models")
    script, corpus = ROOT / "scripts/generated", tmp_path / "corpus"
    for words in (["make", "--keep", corpus, "--cases", "1", "--architecture", "llama"], ["score", corpus]):
        done = subprocess.run([script, *words], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
    cases = [json.loads(line) for line in (corpus / "cases.jsonl").read_text().splitlines()]
    healthy, faulty = ([each for each in cases if bool(each["change"]) is flag] for flag in (False, True))
    assert len(healthy) == 2 and len(faulty) == 4
    assert all(each["error"] is None or each["error"] > 5 * each["twins_error"] for each in faulty)
