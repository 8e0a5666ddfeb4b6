"""Exporting a torch module with dynamo, as ONNX that keeps BatchNormalization and says where each node came from."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

import onnx
import torch

from qcompiler.frontends.naming import set_scope
from qcompiler.frontends.silence import gist
from qcompiler.ir.model import graphs
from qcompiler.ir.serialize import TORCH_SCOPES_KEY, modules_of

OPSET = 18
# Ops that ONNX has as one node, or at all, only from opset 20.
_OPSET_20 = ("aten.gelu", "aten.affine_grid_generator", "aten.grid_sampler")
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"


def capture(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], dynamic: Sequence[Collection[int]]
) -> torch.export.ExportedProgram:
    """Trace a module whose `forward` takes `*tensors`. It is an error if one of the `dynamic` axes gets fixed."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic)
    options = {"dynamic_shapes": (shapes,)} if any(dynamic) else {}
    # With gradients off, torch's attention and encoder layers take fused paths that have no ONNX form.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return torch.export.export(module, tuple(tensors), strict=False, **options)  # type: ignore[arg-type]
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def translate(program: torch.export.ExportedProgram, root: str = "", opset: int | None = None) -> onnx.ModelProto:
    """The program as ONNX, with scopes and weight names counted from the submodule `root`."""
    import onnx_ir.passes.common as passes
    import onnxscript.optimizer

    if opset is None:
        opset = 20 if any(str(node.target).startswith(_OPSET_20) for node in program.graph.nodes) else OPSET
    exported = torch.onnx.export(program, dynamo=True, optimize=False, opset_version=opset, verbose=False)
    assert exported is not None
    passes.InlinePass()(exported.model)
    # Unlike the full optimizer this keeps BatchNormalization, and unlike a plain folder it knows static shapes.
    onnxscript.optimizer.fold_constants(exported.model, onnx_shape_inference=True)
    for tidy in (passes.RemoveUnusedNodesPass(), passes.RemoveUnusedOpsetsPass(), passes.NameFixPass()):
        tidy(exported.model)
    model: onnx.ModelProto = exported.model_proto
    _keep_only_scopes(model, root)
    _separate_outputs(model.graph)
    return model


def below(root: str, path: str) -> str:
    """A dotted path, counted from `root`."""
    return "" if path == root else path.removeprefix(f"{root}.")


def reason(error: BaseException) -> str:
    """The cause at the bottom of an exporter's error."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    return gist(error)


def _keep_only_scopes(model: onnx.ModelProto, root: str) -> None:
    del model.metadata_props[:]
    for graph in graphs(model.graph):
        scope, classes = "", tuple[str, ...]()
        for node in graph.node:
            # A node that the folder made has no record, and belongs with the one before it.
            if record := next((entry.value for entry in node.metadata_props if entry.key == TORCH_SCOPES_KEY), None):
                *modules, _ = ast.literal_eval(record)
                scope = below(root, modules[-1]) if modules and modules[-1] != _NO_MODULE else ""
                classes = modules_of(node, root)
            set_scope(node, scope, classes)
        for part in (graph, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            del part.metadata_props[:]
            part.doc_string = ""


def _separate_outputs(graph: onnx.GraphProto) -> None:
    """Give a node of its own to each output that is an input, a weight or another output."""
    free = {name for node in graph.node for name in node.output}
    for index, output in enumerate(graph.output):
        if output.name not in free:
            graph.node.append(onnx.helper.make_node("Identity", [output.name], [f"output/{index}"]))
            set_scope(graph.node[-1], "")
            output.name = f"output/{index}"
        free.discard(output.name)
