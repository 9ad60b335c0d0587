import ctypes
import os
import subprocess
from pathlib import Path

from harness import need_program

from dbgext.native.process import local_modules


def test_a_library_that_maps_its_first_page_twice_is_one_module(tmp_path):
    (source := tmp_path / "tiny.cc").write_text('int value = 1; extern "C" int get() { return value; }')
    flags = ["-shared", "-fPIC", "-Wl,-z,noseparate-code,-z,max-page-size=0x200000,-z,norelro"]
    subprocess.run([need_program("g++"), source, *flags, "-o", path := tmp_path / "libtiny.so"], check=True)
    function = ctypes.cast(ctypes.CDLL(str(path)).get, ctypes.c_void_p).value
    lines = Path("/proc/self/maps").read_text().splitlines()
    assert sum(line.endswith(str(path)) and line.split()[2] == "00000000" for line in lines) > 1
    modules = [each for each in local_modules(os.getpid()) if each.name == path.name]
    assert [each.find("get") for each in modules] == [function]
