"""Runs in a debugger: lists each address of a library at which dbgext would put a breakpoint."""

import json
import re
from collections import defaultdict

from dbgext.debugger.commands.registry import install
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.locations import LocationBreakpoint, functions_named
from dbgext.debugger.hooks.flow import function_around
from dbgext.support.demangle import demangle, short_name
from dbgext.support.errors import DbgextError


def survey(library, path):
    session, found = install(), defaultdict(set)
    process = Debuggee(session.host)
    module = process.module_named(re.escape(library))
    functions = functions_named(module, "**")
    found["glob"] = {each.address for each in functions}
    for start in found["glob"]:
        # The entries and exits of inlined calls, and the steps after a trap, are among these.
        try:
            code = function_around(process, start)
            found["instruction"].update(code, *(each.successors for each in code.values()))
        except DbgextError:
            found["refused"].add(start)
        process.forget_code()
    for name in {short_name(demangle(each.name)).partition(".")[0] for each in functions}:
        if re.fullmatch(r"\w+(::~?\w+)*", name):
            breakpoint = LocationBreakpoint(session.lifecycle, name, lambda thread: False)
            found["name"].update(breakpoint.addresses)
            breakpoint.delete()
    inside = range(module.start, module.end)
    with open(path, "w") as file:
        json.dump({kind: [at - module.bias for at in found[kind] if at in inside] for kind in found}, file)
