"""The parts that the self-contained HTML reports share. All text goes in through `escaped`."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable
from pathlib import Path

from dbgext import __version__
from dbgext.support.errors import printable

MOST_ROWS = 5000


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def facts(rows: Iterable[tuple[str, str]]) -> str:
    items = "".join(f"<dt>{escaped(label)}</dt><dd>{escaped(text)}</dd>" for label, text in rows)
    return f"<dl>{items}</dl>" if items else ""


def text_cells(*texts: object) -> str:
    return "".join(f"<td>{'' if text is None else escaped(text)}</td>" for text in texts)


def table(headings: Iterable[str], rows: Iterable[str], name: str = "") -> str:
    """The headings and rows are markup already."""
    head = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    opening = f'<table id="{name}">' if name else "<table>"
    body = f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody>"
    return f'<div class="scroll">{opening}{body}</table></div>'


def page(title: str, sections: Iterable[str], style: str, script: str = "") -> str:
    """Its policy lets it load nothing, and run nothing but `script`."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    body = [*sections, f'<p class="key">dbgext {__version__}</p>']
    if script:
        policy += (
            f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        )
        body.append(f"<script>{script}</script>")
    head = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escaped(title)}</title><style>{style}</style></head>"
    )
    return "\n".join([head, "<body>", *body, "</body></html>\n"])
