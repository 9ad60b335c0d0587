"""Cases made from the NumPy networks, in several types and scales and as several runtimes would show them."""

import itertools

import ml_dtypes
import numpy as np

from dbgext import RunWriter
from faults.case import Case
from faults.networks import NETWORKS, OPERATORS
from faults.planted import FAULTS

DTYPES = {"float32": "f4", "bfloat16": ml_dtypes.bfloat16, "float16": "f2", "float64": "f8"}
SCALES = (1e-6, 1, 1e4)
STYLES = ("same names", "fused", "other framework", "plain folder")
_FUSED_ONTO_KERNEL = ("batch_norm", "add", "relu", "gelu")
_FOREIGN = {
    "conv": "Convolution",
    "linear": "MUL_MAT",
    "matmul": "MUL_MAT",
    "add": "pd_op.add",
    "softmax": "SOFT_MAX",
}


def execute(net, seed, dtype, steps, fault=None, culprit=None):
    """The outputs of each step. The float64 reference sums in long double, so its rounding differs too."""
    working = {"float64": "f8", "exact": "g"}.get(dtype, "f4")

    def rounded(values):
        return np.asarray(values).astype(DTYPES.get(dtype, "f8")).astype(working)

    def planted(name, step, values, given):
        if name != culprit or step < fault.step:
            return values
        wide = [item.astype("f8") for item in given]
        return rounded(fault.damage(values.astype("f8"), wide, np.random.default_rng(seed)))

    outputs = []
    with np.errstate(all="ignore"):
        for step in range(steps):
            values = {
                "input": planted(
                    "input", step, rounded(net.make_input(np.random.default_rng([seed, step]))), []
                )
            }
            for node in net.nodes:
                given = [values[name] for name in node.inputs] + [rounded(weight) for weight in node.weights]
                values[node.name] = planted(node.name, step, rounded(node.function(*given)), given)
            outputs.append({name: array.astype(DTYPES.get(dtype, "f8")) for name, array in values.items()})
    return outputs


def _groups(net, style):
    """The nodes that each recorded operator stands for."""
    groups = []
    for node in net.nodes:
        fuses = style == "fused" and groups and groups[-1][0].op in ("conv", "linear")
        if fuses and node.op in _FUSED_ONTO_KERNEL:
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _shown(net, values, style):
    """Each recorded tensor's name, operator and values, and the nodes in it."""
    yield "input", "input", values["input"], ["input"]
    for place, group in enumerate(_groups(net, style)):
        first, output, members = group[0], values[group[-1].name], [node.name for node in group]
        if style != "other framework":
            yield first.name, first.op, output, members
            continue
        op = _FOREIGN.get(first.op, first.op.upper())
        yield op, op, output, members
        if place % 5 == 0:
            yield "reorder", "reorder", output, []


def _operator(group, records, dtype):
    """Return the kind, inputs and arguments of the one operator that computes a group of nodes."""
    inner = {node.name for node in group}
    inputs, arguments = [], {}
    for node in group:
        inputs += [records[name] for name in node.inputs if name not in inner]
        inputs += [weight.astype(dtype) for weight in node.weights]
        arguments.update(OPERATORS[node.op][1])
    return {"kind": OPERATORS[group[0].op][0], "inputs": inputs, "arguments": arguments}


def _add_with_edges(run, net, step, shown):
    """Write one step with its true graph. Whatever follows a reorder reads the reordered copy."""
    nodes, records, latest = {node.name: node for node in net.nodes}, {}, "input"
    for place, (name, op, array, members) in enumerate(shown, 1):
        if op == "input":
            fields = {"role": "input"}
        elif members:
            fields, latest = (
                _operator([nodes[member] for member in members], records, array.dtype),
                members[-1],
            )
        else:
            fields = {"kind": "copy", "inputs": [records[latest]]}
        records[latest] = run.add(name, array, op=op, step=step, is_step_output=place == len(shown), **fields)


def write(folder, net, outputs, style, has_edges):
    """Returns the (step, nodes) of each record. A plain folder cannot hold edges."""
    shown = [(step, *item) for step, values in enumerate(outputs) for item in _shown(net, values, style)]
    if style == "plain folder":
        folder.mkdir(parents=True)
        for number, (_, name, _, array, _) in enumerate(shown):
            np.save(
                folder / f"{number}_{name}.npy",
                array.astype("f4") if array.dtype == ml_dtypes.bfloat16 else array,
            )
    elif has_edges:
        with RunWriter(folder) as run:
            for step, values in enumerate(outputs):
                _add_with_edges(run, net, step, list(_shown(net, values, style)))
    else:
        with RunWriter(folder) as run:
            for step, name, op, array, _ in shown:
                run.add(name, array, op=op, step=step, role="input" if op == "input" else "output")
    return [(step, members) for step, *_, members in shown]


def _fits(dtype, scale):
    return dtype != "float16" or scale == 1  # a healthy float16 run would overflow or vanish


def _reference(folder, net, seed, dtype, steps, has_edges):
    """Narrow runs are held against float32, and wide ones against a more exact sum of their own type."""
    if dtype in ("float16", "bfloat16"):
        outputs = execute(net, seed, "float32", steps)
    else:
        exact = execute(net, seed, "exact" if dtype == "float64" else "float64", steps)
        outputs = [{name: array.astype(dtype) for name, array in values.items()} for values in exact]
    write(folder, net, outputs, "same names", has_edges)
    return outputs


def _settings(seed):
    for build, dtype, scale in itertools.product(NETWORKS, DTYPES, SCALES):
        if _fits(dtype, scale):
            yield (
                f"{build.__name__} {dtype} {scale:g}",
                build(np.random.default_rng(seed), scale),
                dtype,
                scale,
            )


def _is_changed(faulty, clean, name):
    return not np.array_equal(faulty[-1][name].astype("f8"), clean[-1][name].astype("f8"))


def cases(scratch, seed, share=1.0, has_edges=False):
    """Every healthy pair, and a random `share` of the faults, each at a random operator."""
    rng, folders = np.random.default_rng(seed), (scratch / f"{seed}-{n}" for n in itertools.count())
    for label, net, dtype, scale in _settings(seed):
        references = {steps: next(folders) for steps in (1, 2)}
        clean = {}
        for steps, folder in references.items():
            _reference(folder, net, seed, dtype, steps, has_edges)
            clean[steps] = execute(net, seed, dtype, steps)
        for style, steps in zip(STYLES, (2, 1, 2, 1)):
            write(actual := next(folders), net, clean[steps], style, has_edges)
            yield Case(f"{label} {style}, seed {seed}", "healthy, simulated", actual, references[steps])
        ops = {"input": "input", **{node.name: node.op for node in net.nodes}}
        for fault in FAULTS:
            shapes = {name: array.shape for name, array in clean[1][0].items()}
            places = [
                name for name, op in ops.items() if op in fault.ops and fault.rank in (0, len(shapes[name]))
            ]
            places = [name for name in places if shapes[name][-1] > 1]
            is_visible = dtype in (fault.dtypes or DTYPES) and scale in (fault.scales or SCALES)
            if not (places and is_visible) or rng.random() > share:
                continue
            culprit, style, steps = rng.choice(places), rng.choice(STYLES), fault.step + 1
            faulty = execute(net, seed, dtype, steps, fault, culprit)
            group = next((g for g in _groups(net, style) if culprit in [node.name for node in g]), None)
            if _is_changed(faulty, clean[steps], group[-1].name if group else culprit):
                members = write(actual := next(folders), net, faulty, style, has_edges)
                seq = next(
                    n for n, (step, names) in enumerate(members) if step == fault.step and culprit in names
                )
                # What follows inside a fused operator, or a mere scale, can turn one symptom into another.
                causes = fault.causes if not group or group[-1].name == culprit else ()
                name = f"{fault.name} at {culprit}, {label} {style}, seed {seed}"
                yield Case(
                    name, fault.kind, actual, references[steps], lambda r, seq=seq: r.seq == seq, causes
                )
