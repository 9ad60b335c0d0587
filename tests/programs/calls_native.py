"""Calls a native function from several kinds of place, and prints the line that Python gives for each."""

import ctypes
import sys
import threading

add_one = ctypes.CDLL(sys.argv[1]).add_one
data = (ctypes.c_float * 1)()


def here():
    print(f"{__file__}:{sys._getframe(1).f_lineno}")
    return data


def looping():
    for _ in range(2):
        try:
            yield add_one(here(), 1)
        finally:
            pass


add_one(here(), 1)
list(looping())
exec(compile("\n" * 700 + "add_one(here(), 1)", __file__, "exec"))
thread = threading.Thread(target=lambda: add_one(here(), 1))
thread.start()
thread.join()
