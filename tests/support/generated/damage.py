"""Seeded ways to damage a text, a file or a file's name."""

import io
import json
import os
import re
import shutil
import zipfile

NUMBERS = ["0", "-1", "7", "33", "1e999", "1e308", "nan", "\u0663", "\xb2", "9" * 400, "9" * 5000]
NUMBERS += [str(2**power) for power in (24, 31, 40, 63, 64)]
PIECES = [*"\0\n\r\t \"'\\,;:()[]{}<>#/.-=~_*x%", "\x1b[2J", "\x9b", "\u202e", "\xe9", "..", "../", "..."]
VALUES = ["null", "true", "0", "-1", "1", "2", "1.5", "1e308", "-1e308", "5e-324", "NaN", "1e999", "[]", "{}"]
VALUES += [
    "[0]",
    "[-1]",
    "[[]]",
    '["x"]',
    "[null]",
    "[1.5]",
    "[true]",
    '{"a": {"b": []}}',
    "9" * 400,
    "9" * 5000,
]
VALUES += map(str, (2**63, [2**40], [2**63, 2**63], [0, 2**62], [1] * 70, [9] * 9000))
VALUES += ["[" * depth + "]" * depth for depth in (400, 900, 50_000)]
VALUES += map(json.dumps, ("", "x", "input", "nan", "bool", "q4_0", "\ud800", "\0", "\x1b[2J", "a.py:0"))
VALUES += map(json.dumps, ("a" * 300, "a" * 30_000, " " * 30_000, "a.py:" + "9" * 5000))
WELL_TYPED = {
    **dict.fromkeys(("seq", "slot", "step", "call", "depth", "nan", "inf"), (0, 1, -1, 2**64 - 1)),
    **dict.fromkeys(("min", "max", "mean"), (0, 5e-324, 1.7e308, -1.7e308, 2**64 - 1, -(2**63))),
    **dict.fromkeys(("name", "op", "role"), ("", "input", "output", "a", "copy", "quantize")),
    **dict.fromkeys(("shape", "first_nan"), ([], [0], [24], [4, 3, 2], [2**40], [0, 2**40])),
    **dict.fromkeys(("uninitialized", "replaced"), (True,)),
    **dict.fromkeys(
        ("file", "hash", "error", "scope", "phase"), ("", "000000_conv_in0.npy", "md5:0", "backward")
    ),
    "dtype": ("", "bool", "int8", "uint64", "bfloat16", "float64", "complex64", "q4_0"),
}
NPY_TYPES = ["<f4", ">f4", "<f8", "<f2", "|b1", "<c8", "<u8", "O", "<U9", "(2,)f4", [("a", "f4")], 1]
NPY_SHAPES = [(), (0,), (24,), (2, 3, 4), (-2, -12), (True, 24), (0, 2**39), (0, 2**70), (2**38,)]
NPY_SHAPES += [(1,) * 31 + (24,), (1,) * 70, "(" * 300 + ")" * 300]


def _stretched(random, text, length):
    """A short stretch, repeated: what makes a pattern backtrack, and brackets nest."""
    at = random.randrange(len(text) + 1)
    unit = random.choice(
        [text[at : at + random.choice((1, 1, 2, 3, 5, 9, 20))] or "0", random.choice(PIECES)]
    )
    rest = random.choice([text[at:], "!" + text[at:], "\n" + text[at:].partition("\n")[2]])
    return text[:at] + unit * (random.choice((length // 20, length)) // len(unit)) + rest


def damaged_text(random, text, length=60_000):
    at, lines = random.randrange(len(text) + 1), text.splitlines(keepends=True) or [""]
    kind = random.randrange(10)
    if kind < 3:
        return _stretched(random, text, length)
    if kind < 6 and (numbers := list(re.finditer(r"\d+", text))):
        number = random.choice(numbers)
        return text[: number.start()] + random.choice(NUMBERS) + text[number.end() :]
    if kind == 6:
        return text[:at]
    if kind == 7:
        return "".join(random.choices(lines, k=random.randint(1, len(lines) + 2)))
    return text[:at] + random.choice(["", *PIECES]) + text[at + random.choice((0, 1, 1, 8)) :]


def _places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, (dict, list)):
            yield from _places(value)


def _damaged_json(random, text, is_lines=False):
    documents = [json.loads(each) for each in (text.splitlines() if is_lines else [text])]
    parent, key = random.choice(list(_places(documents)))
    parent[key] = "@@"
    if random.random() < 0.1:
        del parent[key]
    return "".join(json.dumps(each) + "\n" for each in documents).replace('"@@"', random.choice(VALUES))


def _contradictory_records(random, text):
    """Well-formed, so they get past the reader and into the analyses."""
    records = [json.loads(line) for line in text.splitlines()]
    for key in random.sample(list(WELL_TYPED), random.randint(1, 5)):
        value = random.choice([None, *WELL_TYPED[key]])
        for record in random.choice([records, [random.choice(records)]]):
            record[key] = value
    return "".join(json.dumps(record) + "\n" for record in records)


def _damaged_bytes(random, data):
    at = random.randrange(len(data) + 1)
    patch = random.choice(
        [b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), random.randbytes(1), random.randbytes(16)]
    )
    return data[:at] + patch + data[at + len(patch) :] if random.random() < 0.8 else data[:at]


def _damaged_npy(random, data):
    if random.random() < 0.3:
        return (
            data[:6]
            + random.choice([b"\2\0\xff\xff\xff\xff", b"\3\0\xff\xff\xff\x3f", b"\1\0\xff\xff"])
            + data[10:]
        )
    element, order, shape = map(random.choice, (NPY_TYPES, (False, False, True, 0), NPY_SHAPES))
    header = f"{{'descr': {element!r}, 'fortran_order': {order}, 'shape': {shape}}}\n".encode()
    values = random.randbytes(random.choice((0, 24, 48, 96, 96, 192)))
    return data[:8] + len(header).to_bytes(2, "little") + header + values


def _damaged_npz(random, data):
    source, stream = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    method = random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
    with zipfile.ZipFile(stream, "w", method) as archive:
        for number, name in enumerate(source.namelist()):
            member = random.choice([_damaged_npy, _damaged_bytes])(random, source.read(name))
            archive.writestr(
                damaged_text(random, name[:-4], 3000).replace("\0", "") + f"{number}.npy", member
            )
    return stream.getvalue()


def _damaged_safetensors(random, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = _damaged_json(random, data[8:end].decode()).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def _damaged_contents(random, suffix, data):
    by_structure = {".npy": _damaged_npy, ".npz": _damaged_npz, ".safetensors": _damaged_safetensors}
    if suffix in by_structure or suffix in (".bin", ".data") or random.random() < 0.05:
        return random.choice([_damaged_bytes, by_structure.get(suffix, _damaged_bytes)])(random, data)
    if suffix == ".jsonl" and random.random() < 0.6:
        return _contradictory_records(random, data.decode()).encode()
    if suffix in (".json", ".jsonl") and random.random() < 0.85:
        return _damaged_json(random, data.decode(), suffix == ".jsonl").encode()
    return damaged_text(random, data.decode()).encode()


def _huge(path):
    path.touch()
    os.truncate(path, (1 << 33) + 1)  # a hole, which takes no disk


STAND_INS = {
    "nothing": lambda path: None,
    "an empty file": lambda path: path.touch(),
    "a folder": lambda path: path.mkdir(),
    "a FIFO": os.mkfifo,
    "a link to itself": lambda path: path.symlink_to(path.name),
    "a link to its folder": lambda path: path.symlink_to("."),
    "a dangling link": lambda path: path.symlink_to("gone"),
    "8 GiB of zeros": _huge,
}


def damage(random, path):
    """Returns what it did."""
    kind = random.random()
    if kind < 0.12 or (path.is_dir() and kind < 0.5):
        name = random.choice(list(STAND_INS))
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        STAND_INS[name](path)
        return f"{name} for {path}"
    if kind < 0.25 or path.is_dir():
        name = re.sub(r"[/\0]", "_", damaged_text(random, path.name, 150))
        name = re.sub(r"9{99,}", "9" * 99, name).encode()[-250:].decode(errors="ignore")
        if not os.path.lexists(path.parent / name):
            path.rename(path.parent / name)
        return f"{path} renamed to {name!r}"
    path.write_bytes(_damaged_contents(random, path.suffix, path.read_bytes()))
    return f"the contents of {path}"
