"""Joining, cutting and shrinking ONNX graphs. This module does not import torch."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from siftline_common.schema import Array

_LARGE = 4096  # values; smaller tensors stay in float32
_CUDA = "CUDAExecutionProvider"

Run = Callable[[Array], Array]


def runner(graph: bytes, *, threads: int = 1, gpu: int | None = None) -> Run:
    """From the one input of a graph without external tensors to its first output.

    It runs on CUDA device `gpu` if onnxruntime was built for that, as onnxruntime-gpu is.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    providers: list[object] = ["CPUExecutionProvider"]
    if gpu is not None and _CUDA in onnxruntime.get_available_providers():
        # TF32 would give other features than the sites' processors do.
        providers.insert(0, (_CUDA, {"device_id": gpu, "use_tf32": 0}))
    session = onnxruntime.InferenceSession(graph, options, providers=providers)
    name = session.get_inputs()[0].name
    return lambda inputs: session.run(None, {name: inputs})[0]


def opset(model: ModelProto) -> int:
    return max((each.version for each in model.opset_import if _is_standard(each)), default=0)


def _is_standard(imported: onnx.OperatorSetIdProto) -> bool:
    return imported.domain in ("", "ai.onnx")


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs_in(inner)


def rename(graph: GraphProto, new_name: Callable[[str], str]) -> None:
    """Change the name of every value and node, in place."""
    for each in graphs_in(graph):
        for named in (*each.input, *each.output, *each.initializer, *each.value_info, *each.node):
            named.name = named.name and new_name(named.name)
        for node in each.node:
            for names in (node.input, node.output):
                names[:] = [name and new_name(name) for name in names]


def joined(first: ModelProto, second: ModelProto, prefix: str) -> ModelProto:
    """`second` on the output of `first`, with `prefix` before all its names. It changes both."""
    version = max(opset(first), opset(second))
    first, second = (
        each if opset(each) == version else onnx.version_converter.convert_version(each, version)
        for each in (first, second)
    )
    source, joint = second.graph.input[0].name, first.graph.output[0].name
    rename(second.graph, lambda name: joint if name == source else prefix + name)
    first.graph.node.extend(second.graph.node)
    first.graph.initializer.extend(second.graph.initializer)
    del first.graph.output[:], first.graph.value_info[:]
    first.graph.output.extend(second.graph.output)
    domains = {each.domain for each in first.opset_import}
    first.opset_import.extend(
        each for each in second.opset_import if not (_is_standard(each) or each.domain in domains)
    )
    first.ir_version = max(first.ir_version, second.ir_version)
    return first


def cut(model: ModelProto, source: onnx.ValueInfoProto, result: onnx.ValueInfoProto) -> ModelProto:
    """Only what it takes to get from `source` to `result`."""
    needed, nodes = {result.name}, []
    for node in reversed(model.graph.node):
        if not (needed - {source.name}).isdisjoint(node.output):
            nodes.append(node)
            for graph in graphs_in(GraphProto(node=[node])):
                needed.update(name for inner in graph.node for name in inner.input if name)
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes[::-1], "main_graph", [source], [result], tensors)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def one_at_a_time(model: ModelProto) -> ModelProto:
    """For any batch size, from a graph for batches of one with float outputs. It changes `model`.

    The weights stay in the outer graph, where patches find them.
    """
    graph, outer = model.graph, [each.name for each in (*model.graph.input, *model.graph.output)]
    source, *results = outer
    node = helper.make_node
    body = GraphProto(name="each", node=graph.node)
    rename(body, lambda name: f"each/{name}" if name in outer else name)
    body.node.insert(0, node("Unsqueeze", ["each/sample", "each/axis"], [f"each/{source}"]))
    body.node.extend(
        node("Squeeze", [f"each/{n}", "each/axis"], [f"each/{n}/row"]) for n in results
    )
    kind = graph.input[0].type.tensor_type.elem_type
    body.input.append(helper.make_tensor_value_info("each/sample", kind, None))
    body.output.extend(floats(f"each/{name}/row") for name in results)
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.int64), "each/axis"))
    del graph.node[:], graph.value_info[:]
    graph.node.append(node("Scan", [source], results, body=body, num_scan_inputs=1))
    return model


def floats(name: str, shape: list[str | int] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def shrink_weights(graph: GraphProto) -> None:
    """Store large tensors as int8, with a scale for each output channel, in place.

    onnxruntime turns them back into floats as it loads. Integer arithmetic would be faster, but
    its answers vary with the processor by more than a site's check of a release allows.
    """
    users = {name: node for each in graphs_in(graph) for node in each.node for name in node.input}
    nodes, scales = [], []
    for tensor in graph.initializer:
        name, shape = tensor.name, tuple(tensor.dims)
        if tensor.data_type != TensorProto.FLOAT or len(shape) < 2 or np.prod(shape) < _LARGE:
            continue
        values = numpy_helper.to_array(tensor)
        if name not in users or not np.isfinite(values).all():
            continue
        kept = 0 if _has_outputs_first(users[name]) else len(shape) - 1
        others = tuple(axis for axis in range(len(shape)) if axis != kept)
        scale = np.maximum(np.abs(values).max(axis=others, keepdims=True), 1e-30) / 127
        whole = np.rint(values / scale).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(whole, f"{name}/int8"))
        scales.append(numpy_helper.from_array(scale, f"{name}/scale"))
        nodes.append(
            helper.make_node("Cast", [tensor.name], [f"{name}/float"], to=TensorProto.FLOAT)
        )
        nodes.append(helper.make_node("Mul", [f"{name}/float", f"{name}/scale"], [name]))
    graph.initializer.extend(scales)
    for node in reversed(nodes):
        graph.node.insert(0, node)


def _has_outputs_first(user: NodeProto) -> bool:
    if user.op_type == "Gemm":
        return any(attribute.name == "transB" and attribute.i for attribute in user.attribute)
    return user.op_type in ("Conv", "Gather", "Transpose")
