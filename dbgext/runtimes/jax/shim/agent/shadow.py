"""Shadow: runs a jaxpr one primitive at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import core

from .plans import Equation, opened, plan_of
from .sites import Lines, Site, is_library
from .values import Value, known, new_value, on_host, privately, remember, value_of

MOST_TRIPS = 1000  # the rest of a longer loop is one operator
_PASSES_ON = ("convert_element_type", "copy", "stop_gradient")
_RESHAPES = ("reshape", "broadcast_in_dim", "squeeze")


@dataclass(frozen=True)
class _Bound:
    """A primitive with its parameters. Equal ones share what was compiled."""

    primitive: Any
    parameters: tuple[tuple[str, Any], ...]
    context: Any

    def __call__(self, *arrays: Any) -> list[Any]:
        with self.context.manager:
            made = self.primitive.bind(*arrays, **self.primitive.get_bind_params(dict(self.parameters)))
        return list(made) if self.primitive.multiple_results else [made]


def _row_of(array: Any, index: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False)


def _stacked(*arrays: Any) -> Any:
    return jax.numpy.stack(arrays)


def _computed(eqn: Any, arrays: Sequence[Any]) -> list[Any]:
    """A program's own primitive runs as it would outside `jit`, which shows up a lowering that disagrees."""
    bound, eager = _Bound(eqn.primitive, tuple(eqn.params.items()), eqn.ctx), eqn.primitive.impl
    code = getattr(getattr(eager, "func", eager), "__code__", None)
    return bound(*arrays) if code and not is_library(code.co_filename) else [*privately(bound, *arrays)]


def _stands_for_its_input(eqn: Any, inputs: Sequence[Value]) -> bool:
    """Return whether it only gives a number another type, or a weight axes of one element."""
    name, given = eqn.primitive.name, inputs[0] if len(inputs) == 1 else None
    if given is None or name not in (_PASSES_ON if given.is_literal else _RESHAPES):
        return False
    if given.is_literal:
        return bool(eqn.outvars[0].aval.dtype.kind != "c")
    before, after = ([size for size in each[0].aval.shape if size != 1] for each in (eqn.invars, eqn.outvars))
    is_transposed = name == "reshape" and eqn.params.get("dimensions")
    return given.name is not None and before == after and not is_transposed


def _scan_counts(eqn: Any) -> tuple[int, int]:
    """Return how many of a scan's inputs are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(constants)), len(list(carried))


def constant_value(array: Any) -> Value:
    """Return the Value of an array that a function closes over. An unknown one is taken for a weight."""
    is_new, value = known(array) is None, value_of(array)
    return remember(value._replace(name="")) if is_new and np.ndim(array) else value


class Shadow:
    """A subclass hears of each operator, and may change how a primitive is computed."""

    def __init__(self) -> None:
        self.count = 0  # of the primitives so far
        self.has_opaque_parts = False

    def report(
        self,
        op: str,
        parameters: dict[str, Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        site: Site,
    ) -> None:
        pass

    def compute(self, eqn: Any, arrays: Sequence[Any]) -> list[Any]:
        return _computed(eqn, arrays)

    def run(self, jaxpr: Any, inputs: Sequence[Value], site: Site, is_jaxs: bool = False) -> list[Value]:
        body = opened(jaxpr)
        constants = map(constant_value, getattr(jaxpr, "consts", ()))
        values = dict(zip([*body.constvars, *body.invars], [*constants, *inputs]))

        def read(atom: Any) -> Value:
            return value_of(atom.val) if isinstance(atom, core.Literal) else values[atom]

        for equation in plan_of(body).equations:
            eqn = equation.eqn
            at = site.inner(Lines() if is_jaxs else equation.lines, eqn.source_info.name_stack)
            values.update(zip(eqn.outvars, self._equation(equation, [*map(read, eqn.invars)], at)))
            for variable in equation.last_reads:
                del values[variable]
        return [*map(read, body.outvars)]

    def primitive(self, eqn: Any, inputs: Sequence[Value], site: Site, made: Any = None) -> list[Value]:
        """Run one equation whole, unless `made` has its results already."""
        self.count += 1
        made = self.compute(eqn, [each.array for each in inputs]) if made is None else made
        if _stands_for_its_input(eqn, inputs):
            return [inputs[0]._replace(array=made[0])]
        outputs = [*map(new_value, made)]
        name, bodies = eqn.primitive.name, [*core.jaxprs_in_params(eqn.params)]
        if name == "jit" and plan_of(bodies[0]).draws:
            self.report(f"random_{eqn.params['name'].lstrip('_')}", {}, inputs, outputs, site)
        else:
            self.has_opaque_parts |= bool(bodies) and not name.startswith(("scatter", "reduce", "select_and"))
            self.report(name, eqn.params, inputs, outputs, site)
        return outputs

    def _equation(self, equation: Equation, inputs: list[Value], site: Site) -> list[Value]:
        eqn = equation.eqn
        name = eqn.primitive.name
        if not equation.is_entered or (name == "scan" and not 0 < eqn.params["length"] <= MOST_TRIPS):
            return self.primitive(eqn, inputs, site)
        if name == "scan":
            return self._scan(eqn, inputs, site)
        if name == "while":
            return self._while(eqn, inputs, site)
        if name == "cond":
            return self._cond(eqn, inputs, site)
        body = eqn.params["jaxpr"] if "jaxpr" in eqn.params else eqn.params["call_jaxpr"]
        if name != "jit":
            return self.run(body, inputs, site)
        plan = plan_of(body)
        if plan.draws:
            return self.primitive(eqn, inputs, site)
        return self.run(
            body, inputs, site.in_function(eqn.params["name"]) if plan.is_users else site, plan.is_jaxs
        )

    def _cond(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        return self.run(eqn.params["branches"][int(on_host(inputs[0].array))], inputs[1:], site)

    def _while(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        carried = inputs[second:]
        if test.out_avals[0].shape:  # under vmap, each example has a test of its own
            return self.primitive(eqn, inputs, site)
        for _ in range(MOST_TRIPS):
            if not on_host(self.run(test, [*inputs[:first], *carried], site)[0].array):
                return carried
            carried = self.run(body, [*inputs[first:second], *carried], site)
        return self.primitive(eqn, [*inputs[:second], *carried], site)

    def _row(self, stacked: Value, index: int, site: Site) -> Value:
        row = new_value(privately(_row_of, stacked.array, np.int32(index)))
        if stacked.name is not None:
            return row._replace(name=stacked.name and f"{stacked.name}[{index}]")
        self.report("scan_row", {"index": index}, [stacked], [row], site)
        return row

    def _scan(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        fixed, count = _scan_counts(eqn)
        carried, stacks = inputs[fixed : fixed + count], inputs[fixed + count :]
        is_over_layers = any(each.name for each in stacks)
        rows = []
        for index in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
            given = [*inputs[:fixed], *carried, *(self._row(each, index, site) for each in stacks)]
            made = self.run(
                eqn.params["jaxpr"], given, site._replace(layer=index) if is_over_layers else site
            )
            carried = made[:count]
            rows.append(made[count:])
        for column in zip(*rows[:: -1 if eqn.params["reverse"] else 1]):
            carried.append(new_value(privately(_stacked, *(each.array for each in column))))
            self.report("scan_stack", {}, column, carried[-1:], site)
        return carried
