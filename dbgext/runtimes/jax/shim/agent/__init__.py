"""The code that runs inside a JAX program. It is loaded as `_dbgext_jax`, and imports nothing else of dbgext.

Each compiled call runs untouched. Then `shadow.py` runs its jaxpr again, one primitive at a time, and reports
those. `rounding.py` judges the gap between the two results.
"""

from __future__ import annotations

import importlib
import sys

# Our modules that have yet to be installed, each with those that it changes or needs.
_waiting = {
    "calls": ("jax._src.api", "jax._src.pjit", "jax._src.array", "jax._src.interpreters.pxla", "jax.numpy"),
    "linen": ("flax.linen.module",),
    "nnx": ("flax.nnx.module", "flax.nnx.statelib", "flax.nnx.transforms.compilation"),
}


def _is_loaded(name: str) -> bool:
    return name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False)


def on_import() -> None:
    """Install the hooks whose modules have finished loading. `trigger.c` calls it before each import."""
    for name, needed in list(_waiting.items()):
        if name in _waiting and all(map(_is_loaded, needed)):
            del _waiting[name]
            try:
                importlib.import_module(f"{__name__}.{name}").install()
            except Exception as error:
                from .link import missed

                package = needed[0].partition(".")[0]
                release = getattr(sys.modules[package], "__version__", "")
                missed(f"{package} {release} is not a release that can be recorded ({error!r:.200})")
