"""Side: one run's records, sorted into those that are judged and those that are only evidence."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from dbgext.runs.graph import VALUE, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.results import results_of
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.families import MOVES, family_of, kind_by_name
from dbgext.verdict.summaries import has_statistics

# These write no new value.
MOVING = frozenset({Kind.VIEW, Kind.COPY, Kind.CAST, Kind.REARRANGE})


def size_of(record: Record | Input) -> int:
    return -1 if record.shape is None else math.prod(record.shape)


def dtype_of(record: Record | Input) -> DType:
    return DTYPES.get(record.dtype or "", DTYPES["float32"])


def is_move(record: Record) -> bool:
    """By its operator's name, for a run with no graph."""
    return family_of(record.op) in MOVES


def is_comparable(record: Record) -> bool:
    is_known = record.has_values or record.hash is not None or has_statistics(record)
    return is_known and not record.error


def _values_key(tensor: Record | Input) -> tuple[object, ...] | None:
    if tensor.min is None or tensor.mean is None:
        return None
    return size_of(tensor), tensor.min, tensor.max, round(tensor.mean / (abs(tensor.min) + 1e-300), 9)


def walk(
    start: Record, step: Callable[[Record], Sequence[Record]], is_end: Callable[[Record], bool], most: int
) -> tuple[list[Record], list[Record]]:
    """Breadth first from `start`: the ends that were reached, and at most `most` records on the way."""
    ends: list[Record] = []
    between, seen = [start], {start.seq}
    for record in between:
        for other in step(record):
            if other.seq not in seen:
                seen.add(other.seq)
                if is_end(other):
                    ends.append(other)
                elif len(between) <= most:
                    between.append(other)
    return ends, between[1:]


class Side:
    """A traced operator's inputs are only evidence: they include folded weights and unfilled buffers."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.has_graph = any(each.inputs for each in run.graph)
        self.subjects: list[Record] = []
        self.setup: list[Record] = []  # weights in the making, which count once an operator reads them
        self.inputs: dict[int, list[Record]] = collections.defaultdict(list)  # by call
        self._first_unwritten = next((each.seq for each in run if each.uninitialized), math.inf)
        has_run_a_model = any(record.phase != "setup" for record in run)
        producing = {record.call for record in run if record.role == "output"} - {None}
        for record in run:
            operator = run.graph.maker(record)
            if record.uninitialized or (operator and operator.displays):
                continue
            if record.phase == "setup" and has_run_a_model:
                self.setup += [record] if record.role == "output" else []
            elif record.role == "input" and record.call in producing and record.op != "input":
                self.inputs[record.call or 0].append(record)
            else:
                self.subjects.append(record)
        self._by_seq = {record.seq: record for record in self.subjects}
        self.seqs = list(self._by_seq)

    def inputs_of(self, record: Record) -> list[Record]:
        return [] if record.call is None else self.inputs.get(record.call, [])

    def has_uninitialized_before(self, record: Record) -> bool:
        return self._first_unwritten < record.seq

    @functools.cached_property
    def runtimes(self) -> object:
        """A compiler counts as one more, since its kernels are none of the runtime's own operators."""
        return self.run.info.get("runtimes"), any(each.kind is Kind.COMPILED for each in self.run.graph)

    @property
    def is_filtered(self) -> bool:
        return self.run.is_filtered

    @functools.cached_property
    def is_an_engine(self) -> bool:
        """Whether it has only the calls that --at named, with code that was not traced between them."""
        filters = self.run.info.get("filters")
        return isinstance(filters, dict) and "at" in filters and not self.run.info.get("runtimes")

    @property
    def is_cut_short(self) -> bool:
        """Whether the user left out steps or calls by another means than --at."""
        return bool(set(self.run.info.get("filters") or ()) - {"at"} or self.run.info.get("dropped_steps"))

    @functools.cached_property
    def steps(self) -> dict[int, list[Record]]:
        steps = collections.defaultdict(list)
        for record in self.subjects:
            steps[record.step].append(record)
        return dict(steps)

    @functools.cached_property
    def numbers(self) -> dict[int | None, int]:
        """The place of each recorded call. `call` itself also counts what a model's loader did unrecorded."""
        calls = sorted({record.call for record in self.run if record.call is not None})
        return {call: place for place, call in enumerate(calls)} if self.setup else {}

    def record(self, seq: int) -> Record:
        return self._by_seq[seq]

    def shape_of(self, seq: int) -> tuple[int, ...]:
        return (self._by_seq[seq].shape or ()) if seq in self._by_seq else ()

    @functools.cached_property
    def results(self) -> list[Result]:
        """What a program takes out before its model first runs, as a loader does, is no result."""
        in_the_model = (each.seq for each in self.subjects if each.scope)
        start = next(in_the_model, 0) if self.run.graph.step_outputs else 0
        found = (each for each in results_of(self.run) if each.record in self._by_seq)
        return [each for each in found if each.kind != VALUE or each.record >= start]

    def leading_to(self, ends: Iterable[Record]) -> set[int]:
        """Return the seq of each tensor that some are computed from, or may be, where edges are missing."""
        if self.is_filtered or not self.has_graph:
            return set(self._by_seq)
        needed = {each.seq for each in ends} | {each.seq for each in self.subjects if each.depth}
        has_gap = False
        for record in reversed(self.subjects):
            # What nothing is seen to read may have left the runtime, and come back as an input from outside.
            if record.seq in needed or (has_gap and not self.children(record)):
                needed.update([record.seq, *(each.seq for each in self.parents(record))])
                has_gap = self.reads_from_outside(record) or (has_gap and bool(self.children(record)))
        return needed

    def reads_from_outside(self, record: Record) -> bool:
        """Return whether it reads values, other than weights, that no recorded operator made."""
        loose = (each for each in self.outside(record) if not each.is_weight and size_of(each) > 1)
        ranges = {(each.min, each.max) for each in self.parents(record)}
        return any((each.min, each.max) not in ranges for each in loose)

    def operator(self, record: Record) -> Operator | None:
        return self.run.graph.maker(record)

    def kind(self, record: Record) -> Kind:
        operator = self.run.graph.maker(record)
        if record.op == "input":
            return Kind.COPY if self.parents(record) else Kind.CONSTANT
        return operator.kind if operator else kind_by_name(record.op)

    def moves(self, record: Record) -> bool:
        return self.kind(record) in MOVING

    def computes(self, record: Record) -> bool:
        return record.role == "output" and self.kind(record) not in (*MOVING, Kind.CONSTANT)

    def function(self, record: Record) -> str | None:
        operator = self.run.graph.maker(record)
        return operator.function if operator else None

    def fuses_an_activation(self, record: Record) -> bool:
        operator = self.run.graph.maker(record)
        return bool(
            operator and self.kind(record) is not Kind.ACTIVATION and "activation" in operator.normalized
        )

    def original(self, record: Record) -> Record:
        """The earliest tensor with the same values, of which this one is a view or a copy."""
        while self.moves(record):
            parts = [each for each in self.parents(record) if size_of(each)]
            sources = [each for each in parts if size_of(each) == size_of(record)]
            if len(sources) != 1 or (len(parts) > 1 and self.kind(record) is Kind.REARRANGE):
                break
            record = sources[0]
        return record

    def given(self, record: Record) -> list[Input]:
        """The inputs that a record was computed from."""
        operator = self.run.graph.maker(record)
        if operator is None or operator.kind is Kind.CONSTANT:  # `zeros_like` reads only a shape
            return []
        count = len(operator.outputs)
        is_one_for_each = operator.kind is Kind.VIEW and count == len(operator.inputs) > 1
        if is_one_for_each and all("[" in (each.parameter or "") for each in operator.inputs):  # of a list
            return [operator.inputs[operator.outputs.index(record.seq)]]
        if operator.kind is Kind.ELEMENTWISE and count > 1 and len(operator.inputs) % count == 0:
            own = operator.inputs[operator.outputs.index(record.seq) :: count]  # it works through lists
            if all(each.shape == record.shape for each in own):
                return own
        return [each for each in operator.inputs if each.role != "shape"]

    def outside(self, record: Record) -> Iterator[Input]:
        """Its weights, and any other input that no judged operator made."""
        return (each for each in self.given(record) if each.producer not in self._by_seq)

    def parents(self, record: Record) -> Sequence[Record]:
        return self._parents.get(record.seq, ())

    def children(self, record: Record) -> Sequence[Record]:
        return self._children.get(record.seq, ())

    def source_of(self, given: Input) -> Record | None:
        return None if given.producer is None else self._by_seq.get(given.producer)

    @functools.cached_property
    def _parents(self) -> dict[int, tuple[Record, ...]]:
        """Values that left the runtime and came back are known by their statistics."""
        parents: dict[int, tuple[Record, ...]] = {}
        latest: dict[object, Record] = {}
        for record in self.subjects if self.has_graph else ():
            given = self.given(record)
            seqs = (seq for each in given for seq in each.producers)
            found = {seq: self._by_seq[seq] for seq in seqs if seq in self._by_seq}
            loose = [one for one in given if one.producer is None and not one.is_weight and size_of(one) > 1]
            for tensor in [record] if record.op == "input" else loose:
                if (twin := latest.get(_values_key(tensor))) and twin.min != twin.max:
                    found[twin.seq] = twin
            if found:
                parents[record.seq] = tuple(found.values())
            if (key := _values_key(record)) and not record.depth:
                latest[key] = record
        return parents

    @functools.cached_property
    def _children(self) -> dict[int, list[Record]]:
        children = collections.defaultdict(list)
        for seq, parents in self._parents.items():
            for parent in parents:
                children[parent.seq].append(self._by_seq[seq])
        return dict(children)


def share_a_runtime(ours: Side, theirs: Side) -> bool:
    return ours.runtimes == theirs.runtimes


def is_engine_against_graph(ours: Side, theirs: Side) -> bool:
    """Return whether only the reference shows what lies between the tensors that the two share."""
    return ours.is_an_engine and theirs.has_graph and not theirs.is_an_engine
