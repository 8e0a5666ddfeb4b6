import json

import pytest

import qcompiler as qc
from qcompiler.qdq import metadata
from tests.graphs import model, run, samples, sqnr
from tests.networks import compiled


def forked():
    """Written so that both wide tensors are live at once."""
    return model(
        """g (float[N,4] x) => (float[N,4] y) {
        [up1] a = Gemm(x, u1)
        [up2] b = Gemm(x, u2)
        [down1] c = Gemm(a, d1)
        [down2] d = Gemm(b, d2)
        [add] y = Add(c, d) }""",
        u1=(4, 100), u2=(4, 100), d1=(100, 4), d2=(100, 4),
    )  # fmt: skip


def test_the_file_has_its_nodes_in_the_order_with_the_least_peak():
    proto = forked()
    result = compiled(proto, target="pot")
    order = [node.name for node in result.model.graph.node if node.op_type in ("Gemm", "Add")]
    assert order == list(result.report.schedule.steps) == ["up1", "down1", "up2", "down2", "add"]
    assert result.report.schedule.cuts == qc.inspect(result.model).schedule.cuts == (104, 108, 108, 108, 12)
    assert qc.inspect(proto, target="pot").total.activation_bytes == 4 * 204
    assert sqnr(run(proto, samples(proto))[0], run(result.model, samples(proto))[0]) > 25


def test_the_report_and_the_file_list_the_tensors_of_each_cut():
    result = compiled(forked(), target="pot")
    live = (("x", "a"), ("x", "a", "c"), ("x", "c", "b"), ("c", "b", "d"), ("c", "d", "y"))
    assert result.report.schedule.tensors == metadata.read(result.model).schedule.tensors == live
    assert qc.inspect(result.model).schedule.tensors == live
    assert qc.Report.model_validate_json(result.report.model_dump_json()).schedule.tensors == live
    stored = json.loads(result.model.metadata_props[0].value)["schedule"]
    assert (stored["names"], stored["tensors"][2]) == (["x", "a", "c", "b", "d", "y"], [0, 2, 3])


def test_a_cut_with_an_unknown_tensor_is_damage():
    proto = compiled(forked(), target="pot").model
    table = json.loads(proto.metadata_props[0].value)
    table["schedule"]["tensors"][0] = [-1]
    proto.metadata_props[0].value = json.dumps(table)
    with pytest.raises(qc.ModelError, match="metadata is damaged"):
        qc.inspect(proto)


def test_a_result_is_quantized_before_the_next_layer_runs():
    nodes = compiled(forked(), target="pot").model.graph.node
    places = [place for place, node in enumerate(nodes) if node.op_type == "Gemm"]
    assert [nodes[place + 1].op_type for place in places] == ["QuantizeLinear"] * 4


def test_the_pass_can_be_turned_off():
    result = compiled(forked(), target="pot", passes={"schedule": False})
    assert result.report.schedule is None
    assert qc.inspect(result.model).total.activation_bytes == 204
