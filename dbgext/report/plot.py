"""Heat maps and histograms, reduced from a tensor of any size one tile at a time."""

from __future__ import annotations

import io
import math
import os
import shutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dbgext.support.errors import DbgextError, printable
from dbgext.support.files import replacing, write_at
from dbgext.support.reading import PathLike
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import Statistics
from dbgext.tensor.view import Box, dense_strides, shape_text

if TYPE_CHECKING:
    from PIL.Image import Image

NAN_COLOUR = (214, 0, 190)
_BLUE, _PAPER, _RED = (33, 88, 170), (247, 247, 244), (185, 35, 30)
_INK = (40, 40, 40)
_SHADES = " .:-=+*#%@"


@dataclass
class Picture:
    """Each cell holds the value furthest from the tensor's middle, so one outlier survives any reduction."""

    cells: Array  # NaN where a cell covers any NaN or Inf
    axes: str  # what the rows and columns are
    statistics: Statistics
    counts: Array  # the histogram of the finite values, from `low` to `high`

    @property
    def low(self) -> float:
        return self.statistics.min or 0.0

    @property
    def high(self) -> float:
        return self.statistics.max or 0.0


def _real(values: Array) -> Array:
    return np.atleast_1d(np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def _axes_text(shape: tuple[int, ...]) -> str:
    if len(shape) < 2:
        return "elements run left to right"
    down = "axis 0" if len(shape) == 2 else f"axes 0 to {len(shape) - 2}"
    return f"{down} down, axis {len(shape) - 1} across"


def _fold(grid: Array, extreme: np.ufunc, values: Array, rows: Array, columns: Array) -> None:
    """Reduce a tile into the grid. Rows and columns are sorted, so those of one cell are neighbours."""
    row_starts, column_starts = (np.flatnonzero(np.diff(cells, prepend=-1)) for cells in (rows, columns))
    if len(row_starts) < len(rows):  # reduceat is slow across rows
        values = np.stack([extreme.reduce(block) for block in np.split(values, row_starts[1:])])
    part = np.ix_(rows[row_starts], columns[column_starts])
    grid[part] = extreme(grid[part], extreme.reduceat(values, column_starts, 1))


def _row_numbers(box: Box, shape: tuple[int, ...]) -> Array:
    rows = np.zeros(1, np.int64)
    for part, stride in zip(box[:-1], dense_strides(shape[:-1])):
        rows = np.add.outer(rows, np.arange(part.start, part.stop) * stride).reshape(-1)
    return rows


def _fractions(values: Array, low: float, high: float) -> Array:
    """From 0 at `low` to 1 at `high`, in halves so that the widest float64 range does not overflow."""
    return np.asarray((values / 2 - low / 2) / (high / 2 - low / 2 or 1.0))


def histogram_of(tensor: Tensor, low: float, high: float, bins: int) -> Array:
    """Counts of the finite values, in equal bins from `low` to `high`."""
    counts = np.zeros(bins, np.int64)
    with np.errstate(all="ignore"):
        for box in tensor.tiles():
            values = _real(tensor.read(box))
            places = (_fractions(values[np.isfinite(values)], low, high) * bins).astype(np.int64)
            counts += np.bincount(places.clip(0, bins - 1), minlength=bins)
    return counts


def picture_of(tensor: Tensor, height: int, width: int, bins: int = 0) -> Picture:
    """All axes but the last are stacked as rows. Complex values are shown by magnitude."""
    if tensor.size == 0:
        raise DbgextError(
            f"shape {shape_text(tensor.shape)} has no elements to plot", "check the tensor or --slice"
        )
    shape = tensor.shape or (1,)
    all_rows, all_columns = math.prod(shape[:-1]), shape[-1]
    height, width = min(height, all_rows), min(width, all_columns)
    lows, highs = np.full((height, width), np.inf), np.full((height, width), -np.inf)
    statistics = Statistics()
    with np.errstate(all="ignore"):
        for box in tensor.tiles():
            stored = tensor.read(box)
            statistics.add(box, stored)
            box = box or (slice(0, 1),)
            rows = _row_numbers(box, shape) * height // all_rows
            columns = np.arange(box[-1].start, box[-1].stop) * width // all_columns
            values = _real(stored).reshape(len(rows), len(columns))
            _fold(lows, np.minimum, values, rows, columns)
            _fold(highs, np.maximum, values, rows, columns)
        low, high = float(statistics.min or 0), float(statistics.max or 0)
        counts = histogram_of(tensor, low, high, bins) if bins else np.zeros(0, np.int64)
        middle = 0.0 if low <= 0 <= high else statistics.mean or 0.0
        cells = np.where(highs - middle >= middle - lows, highs, lows)
    cells[~(np.isfinite(lows) & np.isfinite(highs))] = np.nan
    reduced = ", each cell its most extreme value" if cells.size < tensor.size else ""
    return Picture(cells, _axes_text(tensor.shape) + reduced, statistics, counts)


def colours(cells: Array, low: float, high: float) -> Array:
    """Blue below zero and red above it; data on one side of zero uses that colour's whole range."""
    known = np.nan_to_num(cells)
    if low < 0 < high:
        strength = known / max(-low, high)
    else:
        strength = _fractions(known, low, high) - (high <= 0 and low < high)
    pixels = np.stack([np.interp(strength, (-1, 0, 1), ramp) for ramp in zip(_BLUE, _PAPER, _RED)], -1)
    pixels[np.isnan(cells)] = NAN_COLOUR
    return np.asarray(pixels.round(), np.uint8)


def number_text(value: float, span: float) -> str:
    """With enough digits to tell apart values that lie within `span`."""
    extra = math.log10(abs(value)) - math.log10(span) if value and 0 < span < math.inf else 0
    return f"{value:.{3 + max(0, min(12, math.ceil(extra)))}g}"


def _range_text(picture: Picture) -> str:
    statistics, span = picture.statistics, picture.high - picture.low
    finite = f"{number_text(picture.low, span)} to {number_text(picture.high, span)}"
    odd = [f"{count:,} {kind}" for kind, count in (("NaN", statistics.nan), ("Inf", statistics.inf)) if count]
    return ", ".join([finite if statistics.finite else "no finite values", *odd])


def _shaded_rows(picture: Picture, repeat: int) -> list[str]:
    shares = _fractions(np.nan_to_num(picture.cells), picture.low, picture.high).clip(0, 1)
    shades = np.array(list(_SHADES))[(shares * (len(_SHADES) - 1)).round().astype(int)]
    shades[np.isnan(picture.cells)] = "!"
    return [f"  |{''.join(shade * repeat for shade in row)}|" for row in shades.tolist()]


def _coloured_rows(picture: Picture, repeat: int) -> list[str]:
    # The 256-colour cube, which more terminals show than 24-bit colour.
    cube = np.digitize(colours(picture.cells, picture.low, picture.high), (48, 115, 155, 195, 235))
    codes = 16 + cube @ np.array([36, 6, 1])
    return [
        "  " + "".join(f"\x1b[48;5;{code}m{' ' * repeat}" for code in row) + "\x1b[0m"
        for row in codes.tolist()
    ]


def _histogram_rows(picture: Picture, width: int) -> list[str]:
    span, counts = picture.high - picture.low, picture.counts.tolist()
    counts = counts if span else counts[:1]
    rows = []
    for place, count in enumerate(counts):
        start = picture.low + place * (picture.high / len(counts) - picture.low / len(counts))
        rows.append(
            f"  {number_text(start, span):>11} {'#' * math.ceil(width * count / max(counts))} {count:,}"
        )
    return rows


def plot_text(tensor: Tensor, title: str) -> str:
    """A heat map and a histogram for the terminal, in colour where it has any."""
    width = max(16, min(shutil.get_terminal_size().columns - 4, 96))
    picture = picture_of(tensor, 24, width, 12)
    repeat = max(1, min(4, width // picture.cells.shape[1]))
    in_colour = os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"
    key = (
        "blue below 0, red above, magenta NaN or Inf"
        if in_colour
        else f"'{_SHADES}' low to high, '!' NaN or Inf"
    )
    lines = [
        f"{printable(title)}: {tensor.dtype} {shape_text(tensor.shape)}, {_range_text(picture)}",
        *(_coloured_rows if in_colour else _shaded_rows)(picture, repeat),
        f"  {picture.axes}",
        f"  {key}",
    ]
    if picture.statistics.finite:
        lines += ["", *_histogram_rows(picture, max(8, width - 30))]
    return "\n".join(lines)


def png_bytes(image: Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return stream.getvalue()


def heat_map(cells: Array, low: float, high: float) -> Image:
    """One pixel for each cell."""
    import PIL.Image  # only pictures need it

    return PIL.Image.fromarray(colours(cells, low, high))


def save_plot(path: PathLike, tensor: Tensor, title: str) -> None:
    """The same as a PNG file."""
    import PIL.Image
    import PIL.ImageDraw
    import PIL.ImageFont

    left, width, map_height, bars_height = 24, 768, 432, 130
    picture = picture_of(tensor, map_height, width, 96)
    low, high = picture.low, picture.high
    image = PIL.Image.new("RGB", (width + 2 * left, 720), "white")
    draw, font = PIL.ImageDraw.Draw(image), PIL.ImageFont.load_default(14)
    draw.text((left, 14), printable(title)[:80], _INK, PIL.ImageFont.load_default(18))
    summary = f"{tensor.dtype} {shape_text(tensor.shape)}, {_range_text(picture)}; {picture.axes}"
    draw.text((left, 40), summary, _INK, font)
    nearest = PIL.Image.Resampling.NEAREST
    image.paste(heat_map(picture.cells, low, high).resize((width, map_height), nearest), (left, 66))
    draw.rectangle((left - 1, 65, left + width, 66 + map_height), outline=_INK)
    floor, bar = 670, width // len(picture.counts)
    draw.text(
        (left, 512), "histogram (logarithmic height) over the colour scale; magenta is NaN or Inf", _INK, font
    )
    for place, count in enumerate(picture.counts.tolist()):
        if count:
            top = floor - bars_height * math.log1p(count) / math.log1p(picture.counts.max())
            draw.rectangle((left + place * bar, top, left + (place + 1) * bar - 2, floor), (110, 120, 135))
    shares = np.linspace(0, 1, width)[None]
    image.paste(
        heat_map(low * (1 - shares) + high * shares, low, high).resize((width, 14)), (left, floor + 4)
    )
    for share in (0, 0.25, 0.5, 0.75, 1):
        label = number_text(low * (1 - share) + high * share, high - low)
        draw.text((left + (width - draw.textlength(label, font)) * share, floor + 22), label, _INK, font)
    with replacing(path) as descriptor:
        write_at(descriptor, png_bytes(image), 0)
