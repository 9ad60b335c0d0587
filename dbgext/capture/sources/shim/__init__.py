"""The recorder inside the process.

A small preloaded library starts a runtime's shim at its first operator. The shim measures tensors and queues
events for a writer process, which applies the same policy as the debugger's recorder. A runtime with a shim
has a folder `shim`, with a `SHIM` in its `__init__.py`, a `trigger.c`, a `shim.cc` and a `feed.py`.
"""
