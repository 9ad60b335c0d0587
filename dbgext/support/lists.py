"""Lists of numbers and expressions, as a flag takes them."""

from __future__ import annotations

import re


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def list_items(text: str) -> list[str]:
    """Return the items of a comma list, which may stand in brackets and end with a comma."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()", "{}") and _is_balanced(inner[1:-1]):
        inner = inner[1:-1].strip()
    return split_outside_brackets(inner.removesuffix(","), ",") if inner else []


def _is_balanced(text: str) -> bool:
    """False for what lies between the outer brackets of `(a)*(b)`."""
    depth = 0
    return all((depth := depth + (each in "([{") - (each in ")]}")) >= 0 for each in text)


def literal_or_text(text: str) -> int | str:
    """Return a decimal or hexadecimal integer, or else the text itself."""
    if re.fullmatch(r"[-+]?0[xX][0-9a-fA-F]+", text):
        return int(text, 16)
    return int(text) if re.fullmatch(r"[-+]?[0-9]{1,100}", text) else text
