"""Filling a template. Everything is escaped, and the page's policy lets it load nothing."""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from pathlib import Path

import jinja2
from jinja2.runtime import Context
from markupsafe import Markup, escape

from dbgext import __version__
from dbgext.report.pages.paths import ShortPaths
from dbgext.support.errors import printable

MOST_ROWS = 2000
_TEMPLATES = Path(__file__).with_name("templates")
_LONGEST_TEXT = 2000
_LONGEST_PART = 16  # characters that fit any column, even on a phone
_UNBROKEN = Markup('<span class="tight">{}</span>')
_KEPT_TOGETHER = Markup('<span class="part">{}</span>')
_JOINT = re.compile(r"(?<=[^/]/)|(?<=\.)(?=[A-Za-z_])(?!\w+:\d|npy)|(?<=::)")
_BETWEEN_WORDS = re.compile(r"(?<=[^_]_)(?!_)|(?<=[a-z])(?=[A-Z])")


def _printable(value: object) -> object:
    return "" if value is None else printable(value) if type(value) is str else value


def _part(part: str) -> str:
    """One that is wider than its column breaks between its words, as in Skip|Layer|Norm."""
    if len(part) > _LONGEST_PART and len(words := _BETWEEN_WORDS.split(part)) > 1:
        return _KEPT_TOGETHER.format(Markup("<wbr>").join(words))
    # A browser would break "1e-05" and "Qcur-0" at the hyphen.
    return _UNBROKEN.format(part) if "-" in part and len(part) <= _LONGEST_PART else part


def _word(word: str) -> Markup:
    return Markup("<wbr>").join(map(_part, _JOINT.split(word) if len(word) > _LONGEST_PART else [word]))


@jinja2.pass_context
def _text(context: Context, value: object) -> Markup:
    """With short paths, and with leave to break a long name only between its parts."""
    text = printable(context["short_paths"].within("" if value is None else str(value)))
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    if len(text) <= _LONGEST_PART and "-" not in text:
        return escape(text)
    return Markup(" ").join(map(_word, text.split(" ")))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(text=_text, count="{:,}".format)
    script, style = ((_TEMPLATES / name).read_text("utf-8") for name in ("page.js", "page.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        script=Markup(script), script_hash=digest, style=Markup(style), version=__version__
    )
    return environment


def render(template: str, short_paths: ShortPaths, **values: object) -> str:
    return _environment().get_template(template).render(short_paths=short_paths, **values)
