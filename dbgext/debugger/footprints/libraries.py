"""What the functions of the C library and of OpenMP do to a Machine. Their own code is not followed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from dbgext.debugger.footprints.decoding import R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, RSP
from dbgext.debugger.footprints.machine import UNKNOWN_FLAGS, Machine
from dbgext.debugger.footprints.numbers import WORD, CannotFollow, Number, Root
from dbgext.support.demangle import demangle, short_name

_ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
_MADE_UP_HEAP, _MADE_UP_BLOCK = 1 << 56, 1 << 40
_MATHS = (
    r"_ZGV\w+|(__)?(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma|"
    r"l{0,2}(round|rint)|roundeven|nearbyint|floor|ceil|trunc|fma|fmax|fmin|fmod|fabs|ldexp|scalbn|copysign)"
    r"[fl]?(_finite)?|__(trunc|extend|mul|div)[a-z]{2,4}[23]|__powi.f2"
)
_HARMLESS = (
    r"(__)?v?f?printf(_chk)?|f?puts|f?putc|putchar|fwrite|fflush|clock|clock_gettime|gettimeofday|time|"
    r"rand|random|drand48|omp_get_wtime|_ZNSt6chrono\w+3nowEv"
)
_SUCCEEDS = r"pthread_mutex_(un)?lock|__kmpc_global_thread_num|(omp_set|__kmpc_push)_num_threads"
_NEVER_RETURNS = (
    r"abort|_?exit|__assert_fail|__stack_chk_fail|__cxa_allocate_exception|_ZSt\d+__throw_\w+|"
    r"\w*(4core9panicking|18handle_alloc_error).*"
)
# One thread does all the work of a parallel region.
_IN_A_TEAM = {
    r"omp_get_num_threads|GOMP_single_start|__kmpc_(single|master|reduce\w*)": 1,
    r"omp_get_thread_num|GOMP_(barrier|critical_\w+|atomic_\w+|loop_end\w*)": 0,
    r"__kmpc_(for_static_\w+|dispatch_deinit|barrier|critical|end_\w+)": 0,
}
# These hand work to a GPU or to other threads.
_UNFOLLOWED = (
    r"(__)?cuda[A-Z]\w+|cu[A-Z]\w+|pthread_\w+|GOMP_\w+|__kmpc_\w+|_ZNSt(6thread|18condition_variable)\w+"
)


class DeadEnd(Exception):
    """The call aborts or throws."""


def refusal(name: str) -> CannotFollow:
    return CannotFollow(f"it calls {short_name(demangle(name))}")


class Libraries:
    """Each function takes its arguments from the machine. `call` runs one of the program's functions."""

    def __init__(self, machine: Machine, call: Callable[[Number], None]) -> None:
        self._machine, self._call = machine, call
        self._teams = self._blocks = 0
        self._work: tuple[Number, Number] | None = None  # a loop that the team has yet to take
        self.freed: set[int] = set()

    def _argument(self, number: int) -> Number:
        machine = self._machine
        if number < len(_ARGUMENTS):
            return machine.registers[_ARGUMENTS[number]]
        above_return = 8 * (number - len(_ARGUMENTS) + 1)
        return machine.memory.load((machine.registers[RSP] or 0) + above_return & WORD, 8, None)

    def _store(self, argument: int, size: int, number: Number) -> None:
        address = self._argument(argument)
        self._machine.touch(address, size, is_store=True)
        self._machine.memory.store((address or 0) & WORD, size, number)

    def run(self, function: Callable[[Libraries], Number]) -> None:
        machine, result = self._machine, function(self)
        for number in (*_ARGUMENTS, R10, R11):
            machine.registers[number] = None
        machine.registers[RAX], machine.vectors, machine.flags = result, {}, UNKNOWN_FLAGS

    def copy(self) -> Number:
        self._machine.fill(self._argument(0), self._argument(2), self._argument(1), reads=True)
        return self._argument(0)

    def fill(self) -> Number:
        self._machine.fill(self._argument(0), self._argument(2), self._argument(1))
        return self._argument(0)

    def allocate(self) -> Number:
        self._blocks += 1
        return self._machine.roots.tagged(
            Root(_MADE_UP_HEAP + self._blocks * _MADE_UP_BLOCK, is_allocated=True)
        )

    def allocate_through_pointer(self) -> Number:
        self._store(0, 8, self.allocate())
        return 0

    def free(self) -> Number:
        self.freed.add((self._argument(0) or 0) & WORD)
        return None

    def reallocate(self) -> Number:
        self.free()
        return self.allocate()

    def sine_and_cosine(self, size: int) -> Number:
        self._store(0, size, None)
        self._store(1, size, None)
        return None

    def stop(self) -> Number:
        raise DeadEnd

    def in_a_team(self, name: str, result: int) -> Number:
        if not self._teams:  # the thread does only its own share
            raise refusal(name)
        return result

    def _as_a_team(self, function: Number, arguments: list[Number]) -> Number:
        machine, top = self._machine, self._machine.registers[RSP]
        for register, number in zip(_ARGUMENTS, arguments):
            machine.registers[register] = number
        for number in reversed(arguments[len(_ARGUMENTS) :]):
            machine.push(number)
        self._teams += 1
        self._call(function)
        self._teams -= 1
        machine.registers[RSP] = top
        return None

    def gnu_parallel(self) -> Number:
        return self._as_a_team(self._argument(0), [self._argument(1)])

    def gnu_parallel_loop(self) -> Number:
        self._work = self._argument(3), self._argument(4)
        return self.gnu_parallel()

    def gnu_loop_start(self) -> Number:
        self._work = self._argument(0), self._argument(1)
        return self.gnu_loop_next(4)

    def gnu_loop_next(self, first_pointer: int = 0) -> Number:
        work, self._work = self._work, None
        for place, bound in enumerate(work or ()):
            self._store(first_pointer + place, 8, bound)
        return self.in_a_team("GOMP_loop_start", int(work is not None))

    def llvm_serial(self, change: int) -> Number:
        self._teams += change
        return None

    def llvm_loop_start(self) -> Number:
        self._work = self._argument(3), self._argument(4)
        return None

    def llvm_loop_next(self, size: int) -> Number:
        work, self._work = self._work, None
        for place, bound in enumerate(work or ()):
            self._store(3 + place, size, bound)
        return self.in_a_team("__kmpc_dispatch_next", int(work is not None))

    def llvm_parallel(self) -> Number:
        shared = [self._argument(3 + each) for each in range((self._argument(1) or 0) & 0xFF)]
        thread_number = self._argument(0)  # any readable word will do, since it is only passed on
        return self._as_a_team(self._argument(2), [thread_number, thread_number, *shared])


_FUNCTIONS: list[tuple[str, Callable[[Libraries], Number]]] = [
    (r"(__)?mem(cpy|move)(_chk)?", Libraries.copy),
    (r"(__)?memset(_chk)?", Libraries.fill),
    (r"[mc]alloc|aligned_alloc|memalign|_Zn[wa]m\w*|\w*__rust_alloc(_zeroed)?", Libraries.allocate),
    (r"posix_memalign", Libraries.allocate_through_pointer),
    (r"realloc", Libraries.reallocate),
    (r"free|_Zd[la]Pv\w*|\w*__rust_dealloc", Libraries.free),
    (r"sincosf", functools.partial(Libraries.sine_and_cosine, size=4)),
    (r"sincos", functools.partial(Libraries.sine_and_cosine, size=8)),
    (f"{_MATHS}|{_HARMLESS}", lambda libraries: None),
    (_SUCCEEDS, lambda libraries: 0),
    (r"omp_get_max_threads", lambda libraries: 1),
    (_NEVER_RETURNS, Libraries.stop),
    (r"GOMP_parallel", Libraries.gnu_parallel),
    (r"GOMP_parallel_loop_\w*(dynamic|guided|runtime)", Libraries.gnu_parallel_loop),
    (r"GOMP_loop_(nonmonotonic_)?(dynamic|guided)_start", Libraries.gnu_loop_start),
    (r"GOMP_loop_(?!ull)\w+_next", Libraries.gnu_loop_next),
    (r"__kmpc_serialized_parallel", functools.partial(Libraries.llvm_serial, change=1)),
    (r"__kmpc_end_serialized_parallel", functools.partial(Libraries.llvm_serial, change=-1)),
    (r"__kmpc_dispatch_init_\w+", Libraries.llvm_loop_start),
    (r"__kmpc_dispatch_next_4u?", functools.partial(Libraries.llvm_loop_next, size=4)),
    (r"__kmpc_dispatch_next_8u?", functools.partial(Libraries.llvm_loop_next, size=8)),
    (r"__kmpc_fork_call", Libraries.llvm_parallel),
]


@functools.cache
def library_function(name: str) -> Callable[[Libraries], Number] | None:
    """Return what a function does, or None if its code should be followed. Raises if neither can be."""
    for pattern, function in _FUNCTIONS:
        if re.fullmatch(pattern, name):
            return function
    for pattern, result in _IN_A_TEAM.items():
        if re.fullmatch(pattern, name):
            return functools.partial(Libraries.in_a_team, name=name, result=result)
    if re.fullmatch(_UNFOLLOWED, name):
        raise refusal(name)
    return None
