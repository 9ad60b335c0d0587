"""break-seq."""

from __future__ import annotations

import re

from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.commands.words import split_words
from dbgext.debugger.probes.sequence import Sequence
from dbgext.debugger.probes.sequence_plan import Plan, Step
from dbgext.support.errors import DbgextError, printable

_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_STEP = re.compile(
    r"(?P<target>.*?)(?<!\s)(?:\s+x(?P<count>\d{1,18}|\(.+?\)))?"
    r"(?:\s+if\s+(?P<condition>.*?)(?<!\s))?(?:\s+x(?P<late>\d{1,18}))?",
    re.DOTALL,
)
_FLAG = re.compile(r"--[a-z]")
_CONTINUES = re.compile(r"c|cont|continue|process continue")
_MOVES = re.compile(
    r"(c|cont|continue|[ns]i?|(next|step)i?|fin|finish|u|until|advance|j|jump|r|run|start|kill|detach|q|quit"
    r"|exit|signal|process (continue|kill|detach|launch)|thread (step-\S+|until|continue))( .*)?"
)


def _split(text: str, separator: str, most: int = -1) -> list[str]:
    """Split at a pattern wherever it is not inside quotes."""
    parts, start = list[str](), 0
    for found in re.finditer(f"{_QUOTED}|(?P<separator>{separator})", text):
        if found["separator"] and len(parts) != most:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def _unquoted(text: str) -> str:
    return split_words(text)[0] if re.fullmatch(_QUOTED, text) else text


def _step(text: str) -> Step:
    found = _STEP.fullmatch(_unquoted(text))
    if found is None or found["target"] in ("", "op:") or found["target"].endswith(" if"):
        raise DbgextError(f"'{text}' is not a step", "write LOCATION, executor, op:PATTERN, throw or return")
    count, condition = found["count"] or found["late"] or "1", found["condition"]
    if not count.strip("0"):
        raise DbgextError(f"the count in '{text}' is 0", "counts start at x1")
    target = " ".join(split_words(found["target"]))
    return Step(target, count, condition and _unquoted(condition), found[0])


def _commands(text: str) -> tuple[list[str], bool]:
    """Return the commands after `do`, and whether the program goes on after them."""
    commands = list(filter(None, _split(text, ";")))
    if not commands:
        raise DbgextError("no command follows `do`", "write them as `do COMMAND; COMMAND`")
    if goes_on := bool(_CONTINUES.fullmatch(commands[-1])):
        del commands[-1]
    if moving := next(filter(_MOVES.fullmatch, commands), None):
        raise DbgextError(
            f"`{moving}` would move or end the program in the middle of its stop",
            "only a last `continue` may; use `then return`, or give it after `run`",
        )
    return commands, goes_on


def parse_plan(line: str) -> Plan:
    text, *after_do = _split(line, r"(?<!\S)do(?!\S)", most=1)
    parser, flags, rest = parser_for("break-seq"), [], list[str]()
    words = iter(split_words(text, keeps_quotes=True))
    for word in words:
        if _FLAG.match(word):
            action = parser.action_of(word)
            flags += [word, next(words, "")] if action and action.nargs is None else [word]
        else:
            rest.append(word)
    options = parser.parse(list(map(_unquoted, flags)))
    steps = list(map(_step, _split(" ".join(rest), r"(?<!\S)then(?!\S)")))
    repeats = options.repeat or options.times is not None
    if options.times is not None and re.fullmatch(r"0*|-\d+", options.times):
        raise DbgextError(f"--times '{options.times}' would never stop", "give 1 or more")
    if repeats and steps[0].target == "return":
        raise DbgextError("a first step of `return` cannot repeat", "put a location before it")
    commands, goes_on = _commands(after_do[0]) if after_do else ([], False)
    return Plan(steps, options.any_thread, repeats, options.times, commands, goes_on)


def execute(session: Session, words: list[str]) -> None:
    """`words` holds just the whole line, since conditions and commands keep their quotes."""

    def say(text: str) -> None:
        session.host.write("break-seq: " + "\n  ".join(map(printable, text.splitlines())))

    line = words[0].strip()
    if line not in ("", "status"):
        plan = None if line == "off" else parse_plan(line)
        if session.sequence is not None:
            session.earlier_failure = session.earlier_failure or session.sequence.unmet(is_given_up=True)
            session.sequence.stop()
        session.sequence = None
        if plan:
            sequence = Sequence(session.lifecycle, session.follower, plan, say)
            sequence.stays_when_over = session.detaches_when_done
            sequence.start()
            session.sequence = sequence
            session.host.fail_batch_if(session.sequence_failure)
    say(session.sequence.status() if session.sequence else "off")
