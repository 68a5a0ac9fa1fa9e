"""Whisper's encoder and decoder as ONNX graphs with 8-bit weights."""

import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from backchat.engines.asr.whisper.graph_cache import PROBE_SIZE, products_overflow
from backchat.engines.asr.whisper.weights import Weights

_RUNTIME = "com.microsoft"
_RUNTIME_OPERATORS = {"Gelu", "DynamicQuantizeMatMul", "MultiHeadAttention"}


@cache
def signed_products_overflow() -> bool:
    return products_overflow(probe())


def probe() -> bytes:
    """A product with the largest weights."""
    product = helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    graph = helper.make_graph(
        [product],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, None)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(np.full((PROBE_SIZE,) * 2, 127, np.int8), "w")],
    )
    return bytes(_model_of(graph).SerializeToString())


def _model_of(graph: GraphProto) -> ModelProto:
    operators = [helper.make_opsetid("", 18), helper.make_opsetid(_RUNTIME, 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=operators)


def encoder(weights: Weights) -> bytes:
    """Encodes the `rows` of `features`, which also attend to the given keys and values of other positions.

    It gives their keys and values: each of its own layers', and then those that the decoder attends to.
    """
    graph = _Graph(weights, "encoder")
    x = "features"
    for name, stride in (("encoder/conv1", 1), ("encoder/conv2", 2)):
        x = graph.add(
            "Gelu", graph.add("Conv", x, *graph.floats(name, "weight", "bias"), pads=[1, 1], strides=[stride])
        )
    x = graph.add("Gather", graph.add("Transpose", x, perm=[0, 2, 1]), "rows", axis=1)
    x = graph.add("Add", x, "positions")
    others, outputs = [], []
    for layer in weights.layers("encoder"):
        others += [f"{layer}/other_keys", f"{layer}/other_values"]
        query, *own = graph.query_keys_values(x, layer)
        outputs += [graph.by_head(part, graph.heads) for part in own]
        every = [graph.add("Concat", *pair, axis=2) for pair in zip(outputs[-2:], others[-2:], strict=True)]
        found = graph.add("MultiHeadAttention", query, *every, "", "", "bias", num_heads=graph.heads)
        x = graph.feed_forward(
            graph.add("Add", x, graph.linear(found, f"{layer}/self_attention/linear_1")), layer
        )
    x = graph.norm(x, "encoder")
    outputs += [
        graph.by_head(part, weights.count("decoder/num_heads"))
        for layer in weights.layers("decoder")
        for part in graph.split(graph.linear(x, f"{layer}/attention/linear_1"), 2)
    ]
    return graph.finish(["features", "rows", "positions", "bias", *others], outputs)


def decoder(weights: Weights) -> bytes:
    """From embedded tokens, the encoder's outputs and its own earlier state, to logits and its new state."""
    graph, x = _Graph(weights, "decoder"), "embedded"
    sounds, past, present = [], [], []
    for layer in weights.layers("decoder"):
        sounds += [f"{layer}/sound_keys", f"{layer}/sound_values"]
        past += [f"{layer}/past_keys", f"{layer}/past_values"]
        x, *state = graph.attend_to_past(x, layer, past[-2:])
        present += state
        query = graph.linear(graph.norm(x, f"{layer}/attention"), f"{layer}/attention/linear_0")
        found = graph.add("MultiHeadAttention", query, *sounds[-2:], "", "", "bias", num_heads=graph.heads)
        x = graph.feed_forward(graph.add("Add", x, graph.linear(found, f"{layer}/attention/linear_2")), layer)
    logits = graph.linear(graph.norm(graph.add("Gather", x, "rows", axis=1), "decoder"), "decoder/projection")
    return graph.finish(["embedded", "rows", "bias", *sounds, *past], [logits, *present])


class _Graph:
    def __init__(self, weights: Weights, side: str) -> None:
        self.heads = weights.count(f"{side}/num_heads")
        self._unsigned = signed_products_overflow()
        self._weights = weights
        self._model = _model_of(helper.make_graph([], side, [], []))
        self._names = (f"t{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self._add_with_outputs(1, operator, *inputs, **attributes)[0]

    def constant(self, array: NDArray[Any]) -> str:
        name = next(self._names)
        self._model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def floats(self, name: str, *parts: str) -> list[str]:
        present = (f"{name}/{part}" for part in parts if f"{name}/{part}" in self._weights)
        return [self.constant(self._weights.floats(full)) for full in present]

    def split(self, x: str, parts: int) -> list[str]:
        return self._add_with_outputs(parts, "Split", x, axis=2, num_outputs=parts)

    def norm(self, x: str, name: str) -> str:
        return self.add("LayerNormalization", x, *self.floats(f"{name}/layer_norm", "gamma", "beta"))

    def linear(self, x: str, name: str) -> str:
        matrix, steps = self._weights.bytes(f"{name}/weight")
        zero = self.constant(np.array(128, np.uint8)) if self._unsigned else ""
        # In blocks that fit the CPU's cache, which is several times as fast.
        columns = np.hstack([matrix[at : at + 128].T.copy() for at in range(0, len(matrix), 128)])
        weights = self.constant(columns.view(np.uint8) ^ 128 if zero else columns), self.constant(steps), zero
        bias = self.floats(name, "bias")
        # The operator gives all rows one scale, and a few of Whisper's are far louder than the rest.
        peaks = self.add("ReduceMax", self.add("Abs", x), self.constant(np.array([2])))
        peaks = self.add("Max", peaks, self.constant(np.array(1e-9, np.float32)))
        product = self.add(
            "Mul", self.add("DynamicQuantizeMatMul", self.add("Div", x, peaks), *weights), peaks
        )
        return self.add("Add", product, *bias) if bias else product

    def by_head(self, x: str, heads: int) -> str:
        shape = self.constant(np.array([0, 0, heads, -1]))
        return self.add("Transpose", self.add("Reshape", x, shape), perm=[0, 2, 1, 3])

    def query_keys_values(self, x: str, layer: str) -> list[str]:
        name = f"{layer}/self_attention"
        return self.split(self.linear(self.norm(x, name), f"{name}/linear_0"), 3)

    def attend_to_past(self, x: str, layer: str, past: Iterable[str]) -> list[str]:
        """No token sees a later one. The new state follows the result."""
        inputs = [*self.query_keys_values(x, layer), "", "", "", *past]
        found, *present = self._add_with_outputs(
            3, "MultiHeadAttention", *inputs, num_heads=self.heads, unidirectional=1
        )
        return [self.add("Add", x, self.linear(found, f"{layer}/self_attention/linear_1")), *present]

    def feed_forward(self, x: str, layer: str) -> str:
        wide = self.add("Gelu", self.linear(self.norm(x, f"{layer}/ffn"), f"{layer}/ffn/linear_0"))
        return self.add("Add", x, self.linear(wide, f"{layer}/ffn/linear_1"))

    def finish(self, inputs: list[str], outputs: list[str]) -> bytes:
        graph = self._model.graph
        for names, values in ((inputs, graph.input), (outputs, graph.output)):
            kinds = (TensorProto.INT64 if name == "rows" else TensorProto.FLOAT for name in names)
            values.extend(
                helper.make_tensor_value_info(*pair, None) for pair in zip(names, kinds, strict=True)
            )
        return bytes(self._model.SerializeToString())

    def _add_with_outputs(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [next(self._names) for _ in range(count)]
        domain = _RUNTIME if operator in _RUNTIME_OPERATORS else ""
        self._model.graph.node.append(
            helper.make_node(operator, inputs, outputs, domain=domain, **attributes)
        )
        return outputs
