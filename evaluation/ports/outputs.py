"""Prints how far each unseen case's own output is from its reference's, without dbgext."""

import os
import runpy
import sys
import tempfile

import numpy as np

from ports.case import PROGRAMS
from ports.unseen import PORTS


def output_of(command):
    sys.argv = list(command[1:])
    return np.ravel(runpy.run_path(sys.argv[0])["output"].tolist())


sys.path.insert(0, str(PROGRAMS))
for name, port in PORTS.items():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        port.prepare(folder)
        outputs = {run: output_of(command) for run, command in port.programs.items()}
    for case in port.cases:
        actual, reference = outputs[case.actual], outputs[case.reference]
        print(f"{name}/{case.actual}: {np.linalg.norm(actual - reference) / np.linalg.norm(reference):.1e}")
