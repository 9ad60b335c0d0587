"""Runs inside a debugger: damages the bytes that an adapter reads, and checks how tensor-print takes it."""

import os
import random
import resource
import time

from dbgext.debugger.commands import registry, tensor_print
from dbgext.debugger.commands.operands import parse_tensor
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.values.resolve import apply_flags
from dbgext.support.errors import DbgextError

WORDS = [0, 1, 2, 7, 33, 1 << 16, 1 << 31, (1 << 32) - 1, 1 << 38, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]


def is_mapped(host, address):
    try:
        return address < 1 << 47 and bool(host.read_memory(address, 8))
    except DbgextError:
        return False


def view_of(tensor, process):
    flags = tensor.resolved_flags(process.host, process.host.evaluate)
    return apply_flags(tensor.find(process, process.host.evaluate, flags), flags)


def header_words(host, text):
    """Those of the object itself, and of whatever else its adapter reads outside the libraries' files."""
    process, tensor, read = Debuggee(host), parse_tensor(text), set()
    view_of(tensor, process)
    memory = process.memory
    read_into, read_bytes, pointer = memory.read_into, memory.read, memory.pointer
    memory.read = lambda at, length: (read.update(range(at & ~7, at + length, 8)), read_bytes(at, length))[1]
    memory.read_into = lambda at, to: (read.update(range(at & ~7, at + len(to), 8)), read_into(at, to))[1]
    memory.pointer = lambda at: (read.add(at), pointer(at))[1]
    view_of(tensor, process)
    value = host.evaluate(tensor.text)
    if value.address:
        read.update(range(value.address, value.address + value.type.size - 7, 8))
    # An adapter also tries words that turn out to be no pointers, such as garbage on the stack.
    return sorted(at for at in list(read) if not process.module_at(at) and is_mapped(host, at))


def corrupt(rounds, *texts):
    session, chance = registry.install(), random.Random(0)
    host, refused = session.host, 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for text in texts:
        places = header_words(host, text)
        for _ in range(rounds):
            saved = {
                at: host.read_memory(at, 8)
                for at in chance.sample(places, min(len(places), chance.randint(1, 2)))
            }
            for at, old in saved.items():
                number = int.from_bytes(old, "little")
                word = chance.choice(
                    [*WORDS, number ^ 1 << chance.randrange(64), number ^ 1 << chance.randrange(8), at]
                )
                start, stop = chance.choice([(0, 8), (0, 8), (0, 4), (4, 8)])
                host.write_memory(at + start, word.to_bytes(8, "little")[: stop - start])
            began, write, host.write = time.process_time(), host.write, len
            try:
                tensor_print.execute(session, text.split())
            except DbgextError:
                refused += 1
            finally:
                host.write = write
                for at, old in saved.items():
                    host.write_memory(at, old)
            assert time.process_time() - began < float(os.environ.get("DBGEXT_TEST_SECONDS", "inf")), (
                f"{text} hung on {saved}"
            )
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 200_000
    print(f"survived, and refused {refused}")
