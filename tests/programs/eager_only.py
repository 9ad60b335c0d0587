"""Imported before torch, this leaves out what only its compiler needs: up to 60% of a short program's time.

An optimiser imports Dynamo only to hide from it. Any other use of these modules is an error.
The programs on training, on torch.compile and of the manual do without this.
"""

import sys
import types


def _replace(name, **members):
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)


_replace("torch._meta_registrations")
_replace("torch._dynamo", disable=lambda function, *_, **__: function, graph_break=lambda: None)
_replace("torch._dynamo", trace_rules=types.SimpleNamespace(clear_lru_cache=lambda: None))
