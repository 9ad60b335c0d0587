"""Tests the stand-in for CUDA itself, since other tests are only as strict as it is."""

import os
import subprocess
import sys

from cuda_standin import driver_environment, torch_environment
from harness import PROGRAMS, TIMEOUT, results


def printed(program, environment):
    command, variables = [sys.executable, PROGRAMS / program], {**os.environ, **environment}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return results(done.stdout)


def test_the_driver_is_asynchronous_and_enforces_the_rules_of_capture():
    assert printed("cuda_standin_rules.py", driver_environment()) == ["result kept"]


def test_torch_computes_what_the_cpu_does_without_waiting():
    assert printed("cuda_standin_torch.py", torch_environment()) == ["result kept"]
