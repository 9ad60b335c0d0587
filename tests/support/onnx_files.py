"""Checking a run's graph against the optimised model that its own session saved."""

import numpy as np
from harness import need_package


def _value(attribute):
    import onnx

    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto):
        return "<graph>"
    if isinstance(value, onnx.TensorProto):
        array = onnx.numpy_helper.to_array(value)
        return {"dtype": array.dtype.name, "shape": list(array.shape), "values": array.ravel().tolist()}
    if isinstance(value, list):
        return [each.decode() if isinstance(each, bytes) else each for each in value]
    return value.decode() if isinstance(value, bytes) else value


def tensor_name(record):
    return record.extra.get("tensor", record.name)


def assert_graph_is_the_file(run, path, step=0):
    need_package("onnx")
    import onnx

    model = onnx.load(path)
    records = {each.seq: each for each in run}
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    opset = next(each.version for each in model.opset_import if not each.domain)
    operators = [each for each in run.graph if each.step == step and not records[each.outputs[0]].depth]
    found = {tensor_name(records[each.outputs[0]]): each for each in operators}
    assert sorted(found) == sorted(node.output[0] for node in model.graph.node)
    for node in model.graph.node:
        operator = found[node.output[0]]
        arguments = dict(operator.arguments)
        version = arguments.pop("opset")
        assert arguments == {"domain": node.domain, **{each.name: _value(each) for each in node.attribute}}
        if not node.domain and onnx.defs.has(node.op_type, opset):
            assert version == onnx.defs.get_schema(node.op_type, opset).since_version, node.name
        assert operator.op == node.op_type and operator.kind != "other"
        given = {each.slot: each for each in operator.inputs if each.slot < len(node.input)}
        assert list(given) == [slot for slot, name in enumerate(node.input) if name]
        for slot, each in given.items():
            name = node.input[slot]
            if name in weights:
                assert (each.is_weight, each.name, each.producers) == (True, name, ()), node.name
                assert each.shape == weights[name].shape, each
                kept, stored = run.kept(each), weights[name]
                if node.domain == "com.microsoft.nchwc":  # the file has them in blocks of channels
                    kept, stored = np.sort(kept, None), np.sort(stored, None)
                assert np.array_equal(kept, stored), name
                assert np.isclose(each.norm, np.linalg.norm(weights[name].astype(float).ravel()), rtol=1e-5)
            else:
                (producer,) = (records[seq] for seq in each.producers)
                assert (tensor_name(producer), producer.step, each.is_weight) == (name, step, None)
    results = sorted((each for each in run.graph.results if each.step == step), key=lambda each: each.place)
    assert [(each.place, each.name, tensor_name(records[each.record])) for each in results] == [
        (place, each.name, each.name) for place, each in enumerate(model.graph.output)
    ]
