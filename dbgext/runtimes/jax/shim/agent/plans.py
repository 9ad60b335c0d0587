"""Plan: what is worked out once about a jaxpr."""

from __future__ import annotations

import re
import weakref
from typing import Any, NamedTuple

from jax._src import core

from .sites import Lines, Mark, lines_of

# The primitives whose jaxprs the shadow goes into, with all the parameters that each is known to have.
_CALL = "jaxpr call_jaxpr name"
_ENTERED = {
    "jit": f"{_CALL} in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh keep_unused "
    "inline compiler_options_kvs",
    "closed_call": _CALL,
    "eval_jaxpr": _CALL,
    "remat2": f"{_CALL} prevent_cse differentiated policy",
    "custom_jvp_call": f"{_CALL} jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": f"{_CALL} fwd_jaxpr_thunk num_consts bwd out_trees symbolic_zeros",
    "scan": "jaxpr reverse length unroll num_consts num_carry ft_in ft_out linear _split_transpose",
    "while": "cond_nconsts cond_jaxpr body_nconsts body_jaxpr",
    "cond": "branches branches_platforms",
}
_RANDOM_FILE = re.compile(r"/jax/_src/(random|prng)\b")


class Equation(NamedTuple):
    eqn: Any
    lines: Lines
    is_entered: bool
    last_reads: list[Any]  # the variables that nothing after it needs


class Plan(NamedTuple):
    equations: list[Equation]  # only those that a result needs, so none that just prints
    is_jaxs: bool  # a function of JAX's own, such as `jnp.mean`, whose lines may be those of its first call
    is_users: bool
    has_model: bool
    has_backward: bool
    is_setup: bool  # it only makes a model's weights
    draws: bool  # it is a function of `jax.random`
    obstacle: str | None  # why it must not run a second time


_plans: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _calls_back(eqn: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return "callback" in eqn.primitive.name or any(map(_calls_back, inner))


def _obstacle(eqn: Any) -> str | None:
    name = eqn.primitive.name
    has_effects = any(not isinstance(each, core.NamedAxisEffect) for each in eqn.effects)
    return (
        f"its {name} must not run twice" if has_effects or name == "rng_uniform" or _calls_back(eqn) else None
    )


def _is_entered(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name in _ENTERED and eqn.params.keys() <= set(_ENTERED[name].split())


def _needed(jaxpr: Any) -> list[Equation]:
    live, equations = {each for each in jaxpr.outvars if isinstance(each, core.Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(eqn.outvars):
            read = {each for each in eqn.invars if isinstance(each, core.Var)}
            lines = lines_of(eqn.source_info.traceback)
            equations.append(Equation(eqn, lines, _is_entered(eqn), list(read - live)))
            live |= read
    return equations[::-1]


def _planned(jaxpr: Any) -> Plan:
    equations = _needed(jaxpr)
    eqns = [each.eqn for each in equations]
    entries = [entry for each in eqns for entry in each.source_info.name_stack.stack]
    marks = [each for each in entries if isinstance(each, Mark)]
    inner = [
        plan_of(body)
        for each in equations
        if each.is_entered
        for body in core.jaxprs_in_params(each.eqn.params)
    ]
    has_model = any(not each.is_setup for each in marks) or any(each.has_model for each in inner)
    obstacles = [_obstacle(each.eqn) for each in equations if not each.is_entered]
    file = (jaxpr.debug_info.func_src_info or "").partition(" at ")[2]
    is_jaxs = "-packages/jax/" in file
    has_lines = any(each.lines.source for each in equations) or any(each.is_users for each in inner)
    return Plan(
        equations,
        is_jaxs,
        not is_jaxs and (bool(marks) or has_lines),
        has_model,
        any(each.name == "transpose" for each in entries) or any(each.has_backward for each in inner),
        not has_model and (bool(marks) or any(each.is_setup for each in inner)),
        bool(_RANDOM_FILE.search(file)),
        next(filter(None, [*obstacles, *(each.obstacle for each in inner)]), None),
    )


def plan_of(jaxpr: Any) -> Plan:
    jaxpr = opened(jaxpr)
    if jaxpr not in _plans:
        _plans[jaxpr] = _planned(jaxpr)
    return _plans[jaxpr]
