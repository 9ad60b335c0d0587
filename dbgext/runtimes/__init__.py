"""One module or package for each library whose tensors can be read.

Each is found by itself. Its name is the one that `--as` and `--trace` take, and it has:

    ADAPTER: Adapter
    RUNTIME: Runtime             if it is traced, or if a run records its version
    class Hooks(RuntimeHooks)    in its module `hooks`, if it is traced
"""
