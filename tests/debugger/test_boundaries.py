"""Every address that dbgext would break at in a real optimised library begins an instruction."""

import json
import re
import subprocess

from harness import PROGRAMS, linking, need_dependency, need_program


def test_addresses_agree_with_objdump(debugger, build, tmp_path):
    # GCC's own, with debug info, inlined calls, cold parts and `lock` prefixes.
    folder = need_dependency("llama") / "lib"
    program = build("cold_part.cc", "-Wl,--no-as-needed", *linking(folder, "itm"))
    survey = f"python exec(open('{PROGRAMS}/boundaries.py').read()); survey('libitm.so', 'found.json')"
    debugger.run(program, ["break-seq main", "run", survey])
    found = {kind: set(each) for kind, each in json.loads((tmp_path / "found.json").read_text()).items()}
    listing = subprocess.check_output(
        [need_program("objdump"), "-dz", "--no-show-raw-insn", folder / "libitm.so"], text=True
    )
    starts = {int(each, 16) for each in re.findall(r"^ +(\w+):\t", listing, re.MULTILINE)}
    functions = {int(at, 16) for at in re.findall(r"^(\w+) <_ITM_\w+(?:@@[\w.]+)?>:", listing, re.MULTILINE)}
    assert "lock " in listing and ".cold" in listing and len(functions) > 100
    assert functions <= found["glob"] and len(found["name"]) > len(functions)
    assert len(found["instruction"]) > 0.8 * len(starts)
    assert not {(kind, hex(address)) for kind, each in found.items() for address in each - starts}
