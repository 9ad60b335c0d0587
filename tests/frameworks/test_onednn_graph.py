"""oneDNN's graph, against what the program asked of the library."""

import json

from tracing import record


def test_inputs_edges_and_arguments(debugger, build, onednn):
    run, printed = record(debugger.folder, [build("onednn_graph.cc", *onednn)], debugger=debugger.name)
    assert run.complete and not run.info.get("notes")
    operators = run.graph.operators
    for operator, line in zip(operators, printed, strict=True):
        asked = json.loads(line[line.index("{") :])
        assert (operator.op, operator.kind) == (asked["op"], asked["kind"])
        assert {name: operator.arguments.get(name) for name in asked["arguments"]} == asked["arguments"]
        assert ("post_ops" in operator.arguments) == ("post_ops" in asked["arguments"])
        assert [(each.parameter, each.producer) for each in operator.inputs] == [
            (name, run.records[0].seq if made == "input" else made and operators[made[0]].outputs[made[1]])
            for name, made in asked["inputs"].items()
        ]
        assert all(each.hash and each.file for each in operator.inputs if each.producer is None)
        assert all(
            each.written_as == 0
            for each in operator.inputs
            if each.parameter == "dst" and "post_ops" in operator.arguments
        )
