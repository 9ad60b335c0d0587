"""Loads dbgext: `source dbgext.py` in GDB, `command script import dbgext.py` in LLDB.

`python3 dbgext.py ARGS...` is the `dbgext` shell command, for a checkout that was never installed.
"""


def _load_dbgext(file: str) -> "object":
    # GDB shares this namespace with other scripts, and a folder on sys.path could shadow their imports.
    import importlib.util
    import os
    import sys

    if not hasattr(sys.modules.get("dbgext"), "__path__"):
        package = os.path.join(os.path.dirname(os.path.realpath(file)), "dbgext", "__init__.py")
        spec = importlib.util.spec_from_file_location("dbgext", package)
        assert spec and spec.loader
        sys.modules["dbgext"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules["dbgext"]


def __lldb_init_module(debugger: object, session: object) -> None:
    """Reached through a symbolic link; otherwise LLDB finds the package of the same name first."""
    package = _load_dbgext(__file__)
    globals()["__getattr__"] = lambda name: getattr(package, name)  # LLDB keeps this module as `dbgext`
    vars(package)["__lldb_init_module"](debugger, session)


if __name__ == "__main__":
    dbgext = _load_dbgext(__file__)
    if "_gdb" in __import__("sys").modules:
        __import__("dbgext.debugger.commands.registry", fromlist=["install"]).install()
    else:
        __import__("dbgext.support.dependencies", fromlist=["install_finder"]).install_finder()
        __import__("dbgext.__main__")
