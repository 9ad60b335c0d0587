"""The hooks in JAX, and the recording of one compiled call."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import api, api_util, core, pjit, source_info_util, traceback_util
from jax._src.interpreters import pxla

from . import takings
from .link import ENDED, WANTED, link, missed
from .plans import Plan, opened, plan_of
from .reports import Ended, ReportedShadow, report
from .rounding import judge
from .sites import OWN_FOLDER, Site, current_site
from .steps import Outermost, as_outermost, named_arguments, outermost
from .values import (
    Value,
    guarded,
    is_recording,
    is_tensor,
    new_value,
    on_host,
    privately,
    remember,
    this_thread,
    unchecked,
    value_of,
)


class _Thread(threading.local):
    has_jaxpr = False  # the next executable that runs is that of a call which is being recorded


_this_thread = _Thread()


def hook(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by a wrapper, which takes the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, hooked)


def _whole(
    op: str, name: str, cause: str | None, inputs: Sequence[Value], real: Sequence[Any], site: Site
) -> None:
    outputs = [remember(new_value(each)) for each in real]
    report(op, {"name": name, "cause": cause} if cause else {}, inputs, outputs, site, is_opaque=bool(cause))


def _is_one_primitive(jaxpr: Any, plan: Plan) -> bool:
    if plan.is_users or len(plan.equations) != 1 or plan.equations[0].is_entered:
        return False
    eqn, body = plan.equations[0].eqn, opened(jaxpr)
    return bool(list(eqn.invars) == list(body.invars) and list(eqn.outvars) == list(body.outvars))


def _shadowed(jaxpr: Any, name: str, inputs: list[Value], real: Sequence[Any] | None, site: Site) -> None:
    plan, shadow = plan_of(jaxpr), ReportedShadow()
    site = site.in_function(name) if plan.is_users and not plan.has_model else site
    expected = shadow.run(jaxpr, inputs, site, plan.is_jaxs)
    if real is None:
        return
    given = {each.number for each in inputs}
    for array, value, gap in zip(real, expected, judge(jaxpr, inputs, shadow, expected, real)):
        is_equal = not is_tensor(array) or on_host(array).tobytes() == on_host(value.array).tobytes()
        if is_equal and (value.number in given or value.is_literal or not plan.is_users):
            remember(value._replace(array=array))
        else:
            result = remember(new_value(array))
            is_sound = gap.allowed is None or gap.error <= gap.allowed  # then it is its last operator's
            place = shadow.sites.get(value.number, site) if is_sound else site
            report("compiled_result", {"name": name, **gap._asdict()}, [value], [result], place)


def _record(jaxpr: Any, name: str, inputs: list[Value], real: Sequence[Any] | None, site: Site) -> None:
    """`real` is None if the call failed."""
    plan = plan_of(jaxpr)
    if real is None:
        if not plan.obstacle:  # as with jax_debug_nans, whose NaN the scan can then place
            _shadowed(jaxpr, name, inputs, None, site)
    elif any(isinstance(each.array, core.Ref) for each in inputs):
        missed(f"{name} was given a mutable array, whose changes are not recorded")
    elif site.phase == "setup" or plan.is_setup:
        _whole(name, name, None, inputs, real, site._replace(phase="setup"))
    elif _is_one_primitive(jaxpr, plan):
        for value in ReportedShadow().primitive(plan.equations[0].eqn, inputs, site, real):
            remember(value)
    elif plan.draws:
        _whole(f"random_{name.lstrip('_').removeprefix('random_')}", name, None, inputs, real, site)
    elif plan.obstacle:
        _whole("jit", name, plan.obstacle, inputs, real, site.in_function(name))
    elif not all(getattr(each.array, "is_fully_addressable", True) for each in inputs):
        _whole("jit", name, "it spans several processes", inputs, real, site.in_function(name))
    else:
        try:
            _shadowed(jaxpr, name, inputs, real, site)
        except Ended:
            raise
        except Exception as error:
            missed(f"the operators of {name} could not all be recorded ({error!r:.200})")
            _whole("jit", name, "its shadow failed", inputs, real, site.in_function(name))


def _copy(array: Any) -> Any:
    return array.copy()


def _copied(value: Value) -> Value:
    return (
        value._replace(array=privately(_copy, value.array)) if isinstance(value.array, jax.Array) else value
    )


def _has_finished(arrays: Sequence[Any]) -> bool:
    """Wait for results, with no lock held since a callback may call JAX. The program meets errors later."""
    with contextlib.suppress(Exception):
        jax.block_until_ready(arrays)
        return True
    return False


def _around(
    execute: Callable[[], Any],
    arrays: Sequence[Any],
    donated: Sequence[bool],
    jaxpr: Any,
    record: Callable[[list[Value], Sequence[Any] | None, Site], None],
) -> Any:
    """Return what `execute` does, and record it. With a jaxpr, the results are the first part of that."""
    inputs = None
    with guarded("a call"), unchecked():
        site, plan = current_site(), jaxpr and plan_of(jaxpr)
        call = outermost() or (Outermost({}, is_a_step=True) if plan and plan.has_model else None)
        if call and site.phase == "forward" and not (plan and plan.is_setup):
            _has_finished(arrays)
            call.begin(plan)
        if link.reply == WANTED:
            values = map(value_of, arrays)
            inputs = [_copied(each) if is_lost else each for each, is_lost in zip(values, donated)]
    real = None
    try:
        returned = execute()
        real = returned[0] if jaxpr else returned
        return returned
    except BaseException as error:
        inputs = inputs if isinstance(error, api_util.InternalFloatingPointError) else None
        raise
    finally:
        if inputs is not None:
            with guarded("a call"), unchecked(), contextlib.suppress(Ended):
                if _has_finished(real or ()):
                    with link.lock:
                        record(inputs, real, site)
                else:
                    missed("a compiled call failed")


def _call_with_jaxpr(original: Callable[..., Any], *arrays: Any, **parameters: Any) -> Any:
    if not is_recording():
        return original(*arrays, **parameters)

    def execute() -> Any:
        _this_thread.has_jaxpr = True
        try:
            return original(*arrays, **parameters)
        finally:
            _this_thread.has_jaxpr = False

    jaxpr = parameters["jaxpr"]
    record = functools.partial(_record, jaxpr, parameters["name"])
    return _around(execute, arrays, parameters["donated_invars"], jaxpr, record)


def _run_executable(original: Callable[..., Any], executable: Any, *arrays: Any) -> Any:
    has_jaxpr, _this_thread.has_jaxpr = _this_thread.has_jaxpr, False
    if has_jaxpr or not is_recording():
        return original(executable, *arrays)
    name = executable.name.removeprefix("jit(").removesuffix(")")

    def record(inputs: list[Value], real: Sequence[Any] | None, site: Site) -> None:
        if real is not None:
            _whole("jit", name, "it was compiled ahead of time", inputs, real, site.in_function(name))

    return _around(lambda: original(executable, *arrays), arrays, [True] * len(arrays), None, record)


def _call_compiled(original: Callable[..., Any], compiled: Any, *args: Any, **kwargs: Any) -> Any:
    return as_outermost(
        lambda: Outermost(named_arguments(None, args, kwargs), False),
        lambda: original(compiled, *args, **kwargs),
    )


def _call_jitted(
    original: Callable[..., Any], traced: Any, flat: Any, function: Any, args: Any, kwargs: Any
) -> Any:
    made: list[Any] = []

    def call() -> Any:
        made.append(original(traced, flat, function, args, kwargs))
        return made[0][0]

    is_users = False
    if is_recording():
        with guarded("a call"):
            is_users = plan_of(traced.params["jaxpr"]).is_users
    if not is_users:
        return original(traced, flat, function, args, kwargs)
    as_outermost(lambda: Outermost(named_arguments(function, args, kwargs), False), call)
    return made[0]


def _value_and_grad(original: Callable[..., Any], fun: Any, *options: Any, **named: Any) -> Any:
    differentiated = original(fun, *options, **named)

    @functools.wraps(differentiated)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return as_outermost(
            lambda: Outermost(named_arguments(fun, args, kwargs), True),
            lambda: differentiated(*args, **kwargs),
        )

    return hooked


def _no_shortcut(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keep C++ from calling an executable by itself, unless the call is ours or the recording has ended."""
    return original(*args, **kwargs) if this_thread.is_private or link.reply == ENDED else None


def install() -> None:
    traceback_util.register_exclusion(OWN_FOLDER)
    source_info_util.register_exclusion(OWN_FOLDER)
    hook(pjit, "_get_fastpath_data", _no_shortcut)
    hook(pjit, "_pjit_call_impl_python", _call_with_jaxpr)
    hook(pjit, "_run_python_pjit", _call_jitted)
    hook(pxla.MeshExecutable, "create_cpp_call", _no_shortcut)
    hook(pxla.ExecuteReplicated, "__call__", _run_executable)
    hook(pxla.stages.Compiled, "__call__", _call_compiled)
    hook(api, "value_and_grad", _value_and_grad)
    jax.value_and_grad = api.value_and_grad
    takings.install()
