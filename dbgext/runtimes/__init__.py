"""One module or package for each library whose tensors can be read.

Each is found by itself. Its name is the one that `--as` and `--trace` take, and it has:

    ADAPTER: Adapter             if a debugger can read its tensors
    RUNTIME: Runtime             if it is traced, or if a run records its version
    class Hooks(RuntimeHooks)    in its module `hooks`, if a debugger traces it
    read                         in its module `reader`, to put its operators into the vocabulary
    computation                  in its module `replay`, for `dbgext check`
"""
