"""The `dbgext` command inside a debugger."""

from __future__ import annotations

from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import help_text, parser_for
from dbgext.support.dependencies import missing_packages, private_folder
from dbgext.support.errors import DbgextError
from dbgext.support.installing import install_packages
from dbgext.support.this_python import abi_tag


def execute(session: Session, words: list[str]) -> None:
    if parser_for("dbgext").parse(words).action is None:
        session.host.write(help_text("dbgext"))
        return
    if missing_packages():
        session.host.write(f"dbgext: installing packages in {private_folder(abi_tag())}")
        install_packages(abi_tag(), own_python=None)
    if missing := missing_packages():
        raise DbgextError(f"this Python still cannot import {', '.join(missing)}", "restart the debugger")
    session.host.write("dbgext: ready")
