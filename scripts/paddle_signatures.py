"""Prints dbgext/runtimes/paddle/signatures.txt, by asking the installed Paddle for each operator's schema."""

import ctypes
import re

import paddle

from dbgext.native.elf import ElfFile
from dbgext.native.stl import STRING_SIZE, read_string, vector_items
from dbgext.tensor.memory import Memory

# An OpInfoTuple lies in reverse: the name, an OpRunTimeInfo, and vectors of outputs, attributes and inputs.
KERNEL, KERNEL_PARAMETERS, EXTRAS, OUTPUTS, INPUTS = 88, 120, 240, 376, 424
INPUT_SIZE = OUTPUT_SIZE = 72
IS_ATTRIBUTE = 66  # in an OpInputInfo


class OwnMemory(Memory):
    def read_into(self, address: int, buffer: memoryview) -> None:
        buffer[:] = ctypes.string_at(address, len(buffer))


def main() -> None:
    path, memory = paddle.base.libpaddle.__file__, OwnMemory()
    library, result = ctypes.CDLL(path), ctypes.create_string_buffer(1024)
    start = ctypes.addressof(result)

    def names(offset: int, size: int = STRING_SIZE) -> list[str]:
        return [read_string(memory, item) for item in vector_items(memory, start + offset, size)]

    # Dividing by a number has a kernel, but no operator to ask.
    by_op: dict[str, list[list[str]]] = {"div_scale": [["x"], ["scale"], ["out"], [], ["scale"], []]}
    by_kernel: dict[str, list[list[str]]] = {}
    namesakes: set[str] = set()  # operators that have their kernel's name
    symbols = [each.name for each in ElfFile(path).matching(r"_ZN6paddle\w*7dialect\w+Op9GetOpInfoB5cxx11Ev")]
    for symbol in sorted(symbols, key=lambda name: ("onednn" in name, name)):
        if re.search("Sp_?Op9", symbol):  # sparse operators reuse the dense ones' names
            continue
        library[symbol](result)
        op, kernel = (read_string(memory, start + offset).rstrip("_") for offset in (0, KERNEL))
        operands, parameters = names(INPUTS, INPUT_SIZE), names(KERNEL_PARAMETERS)
        items = vector_items(memory, start + INPUTS, INPUT_SIZE)
        tensors = [name for name, item in zip(operands, items) if not memory.integer(item + IS_ATTRIBUTE, 1)]
        inputs = [name for name in parameters if name in tensors]
        attributes = [name for name in parameters if name not in tensors]
        types = [read_string(memory, item + STRING_SIZE) for item in items]
        scalars = [name for name, kind in zip(operands, types) if kind.endswith("::ScalarAttribute")]
        outputs = names(OUTPUTS, OUTPUT_SIZE)
        fields = [inputs, attributes, outputs, [] if inputs == tensors else tensors, scalars]
        if kernel:
            by_op.setdefault(f"onednn_op.{op}" if "onednn" in symbol else op, [*fields, names(EXTRAS)])
            if "onednn" not in symbol and (op == kernel or kernel not in namesakes):
                by_kernel[kernel] = [*fields, []]
                namesakes |= {op} & {kernel}
    print(f"# Paddle {paddle.__version__}, written by scripts/paddle_signatures.py. See signatures.py.")
    table = {**by_op, **{f"kernel.{name}": fields for name, fields in by_kernel.items()}}
    for name, fields in sorted(table.items()):
        if "." not in name or fields != by_op.get(name.partition(".")[2]):  # else the plain name serves
            print("|".join([name, *map(" ".join, fields)]))


if __name__ == "__main__":
    main()
