"""OpenVINO: the nodes that its CPU plugin runs, and ov::Tensor."""

from __future__ import annotations

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.values.adapter import Adapter
from dbgext.native.process import Module
from dbgext.native.runtimes import Runtime, version_in
from dbgext.runtimes.openvino.files import CORE, CPU_PLUGIN
from dbgext.tensor.view import TensorView


def version(module: Module) -> str | None:
    """Return the release. A library's own name ends with it in short, as 2651 for 2026.5.1."""
    pattern = r"VERSION_MAJOR +(\d+)\s.*VERSION_MINOR +(\d+)\s.*VERSION_PATCH +(\d+)"
    found = version_in(module, pattern, "include/openvino/core/version.hpp")
    return found or module.name.partition(".so.")[2] or None


def _view(process: Debuggee, address: int) -> TensorView:
    from dbgext.runtimes.openvino.tensors import view  # every start imports this file

    return view(process, address)


ADAPTER = Adapter(("ov::Tensor",), _view)
RUNTIME = Runtime(
    libraries=f"{CORE}|{CPU_PLUGIN}",
    version=version,
    traced_in=f"{CORE}|{CPU_PLUGIN}",
    python_packages="openvino",
    python_files=r"/openvino/(_ov_api|runtime/ie_api|utils/\S*)\.py$",
    converts_in="/openvino/(tools/ovc|frontend)/",
    namespaces=("ov::",),
)
