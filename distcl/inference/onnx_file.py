"""One ONNX file: uint8 images [N, H, W, C] of any size in, each class's probability out."""

import json
import logging
import warnings

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from distcl.data.frames import Frame
from distcl.errors import InputError
from distcl.inference.model import Model
from distcl.inference.prediction import Question
from distcl.methods.shared.predictor import Ensemble
from distcl.models.embedder import embedding_network

OPSET = 18
MOST_BYTES = 2**31 - 2**24
"""Of the weights, which leaves the graph its part of what one protobuf message can hold."""
ASPECT_POLICIES = {"stretch": "stretch", "pad": "not_larger", "crop": "not_smaller"}


class Whole(nn.Module):
    """From framed images [N, C, H, W], 0 to 255, to the probabilities of `classes`."""

    def __init__(self, model: Model, task: int | None, classes: range) -> None:
        super().__init__()
        self.distortion, self.classes, self.temperature = model.distortion(task), classes, model.temperature
        self.trunk = embedding_network(model.embedding_trunk) if model.embedding_trunk else nn.Identity()
        self.network = Ensemble(model.method.predictor(task))

    def forward(self, framed: Tensor) -> Tensor:
        logits = self.network(self.trunk(self.distortion(framed.round().clamp(0, 255)) / 255))
        return (logits[:, self.classes.start : self.classes.stop] / self.temperature).softmax(1)


def to_onnx(model: Model, task: int | None) -> bytes:
    model.check(Question(task))
    classes = range(len(model.classes)) if task is None else model.method.tasks[task]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            Whole(model, task, classes).eval(),
            (torch.zeros(2, *model.frame.shape),),
            input_names=["framed"],
            output_names=["probabilities"],
            dynamic_shapes=[{0: "N"}],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    size = sum(each.const_value.nbytes for each in program.model.graph.initializers.values() if each.const_value)
    if size > MOST_BYTES:
        raise InputError(f"this model takes {size / 2**30:.1f} GiB, and an ONNX file ends at 2 GiB: use `distcl serve`")
    exported = program.model_proto
    _add_framing(exported.graph, model.frame)
    for node in exported.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    helper.set_model_props(exported, {"classes": json.dumps([model.classes[label] for label in classes])})
    return bytes(exported.SerializeToString())


def _add_framing(graph: onnx.GraphProto, frame: Frame) -> None:
    """Scales, then crops or pads about the centre, as `Frame.decode` does."""
    channels, *size = frame.shape
    for name, sides in (("scaled_size", frame.scaled), ("framed_size", size)):
        graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [2], sides))
    graph.initializer.append(helper.make_tensor("fill", TensorProto.FLOAT, [channels, 1, 1], frame.fill[:channels]))
    resize = {"mode": "cubic", "cubic_coeff_a": -0.5} if frame.filter == "bicubic" else {"mode": "linear"}
    nodes = [
        helper.make_node("Transpose", ["images"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["planes"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node(
            "Resize",
            ["floats", "", "", "scaled_size"],
            ["scaled"],
            axes=[2, 3],
            antialias=1,
            exclude_outside=1,
            keep_aspect_ratio_policy=ASPECT_POLICIES[frame.fit],
            **resize,
        ),
        helper.make_node("Sub", ["scaled", "fill"], ["above_fill"]),  # ONNX pads with zeros
        helper.make_node("CenterCropPad", ["above_fill", "framed_size"], ["centred"], axes=[2, 3]),
        helper.make_node("Add", ["centred", "fill"], ["framed"]),
        *graph.node,
    ]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.append(helper.make_tensor_value_info("images", TensorProto.UINT8, ["N", "H", "W", channels]))
