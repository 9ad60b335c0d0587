"""JAX. It is recorded from inside the program, by the Python code in `shim/agent/`."""

from __future__ import annotations

from dbgext.native.runtimes import Runtime, version_in

LIBRARY = r"libjax_common\.so"

RUNTIME = Runtime(
    libraries=LIBRARY,
    version=lambda module: version_in(module, r"_release_version.* = ['\"](.+)['\"]", "jaxlib/version.py"),
    ignores_caps=True,
    traced_in=LIBRARY,
    python_packages="(jax|flax|optax)$",
    needs_its_shim=True,
)
