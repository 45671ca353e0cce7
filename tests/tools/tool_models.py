"""Small models for the tools' tests, and helpers that run the command in this process."""

import io
import json
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb

import nnjit
from nnjit.cli.app import run_command
from nnjit.tools import Options
from nnjit.tools.inference.model_context import ModelContext
from support import Constant, Input, Output, Variable, operator, random, write_model

COLORS = ["red", "green", "blue"]
UNIT_RANGE = {"mean": [0], "std": [255]}


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = run_command([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def run_cli_json(*arguments):
    """Run a command with --json, and parse its output as strict JSON."""

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = run_cli(*arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out, parse_constant=reject_constant)


def run_cli_expecting_error(*arguments):
    """Run a command that must fail, and return its one-line error message."""
    result = run_cli(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1), result
    return result.err


def read_input(model, source, **options):
    """Return the array that the tools make of `source`, for a model with one input."""
    (array,) = ModelContext(model, Options(**options)).read_inputs(source).arrays
    return array


def record_backends(monkeypatch):
    """Return a list that receives the back end of each model that is compiled."""
    compile_model, backends = nnjit.Model.compile, []

    def compile_and_record(*arguments, **options):
        compiled = compile_model(*arguments, **options)
        backends.append(compiled.backend)
        return compiled

    monkeypatch.setattr(nnjit.Model, "compile", compile_and_record)
    return backends


def write_file(path, content):
    path.write_bytes(content)
    return path


def make_echo_model(shape, dtype="float32", edit=None, **details):
    """An identity model, whose output shows how a tool converted its input."""
    sizes = [1 if size is None else size for size in shape]
    signature = [-1 if size is None else size for size in shape]
    x = Input(np.zeros(sizes, dtype), name="x", signature=signature, **details)
    y = operator("RESHAPE", [x, operator("SHAPE", [x], Output("int32"), out_type="int32")], Output(dtype, **details))
    y.name = "y"
    return write_model([x], [y], edit=edit)


def make_color_model():
    """Classifies an image as one of COLORS. Its metadata has the normalisation, but no labels."""
    return make_model_with_metadata(make_bare_color_model, [UNIT_RANGE])


def make_bare_color_model(edit=None):
    image = Input(np.zeros((1, 4, 4, 3), np.float32), name="image")
    means = operator("MEAN", [image, [1, 2]], Output("float32", (1, 3)))
    return write_model([image], [operator("SOFTMAX", [means], Output("float32", (1, 3)), beta=5.0)], edit=edit)


def make_difference_model():
    a, b = (Input(np.zeros(2, np.float32), name=name) for name in ("a", "b"))
    return write_model([a, b], [operator("SUB", [a, b], Output("float32", (2,), name="difference"))])


def make_accumulator_model(size):
    """Has state: each run adds its input to the last run's result."""
    x, identity = Input(np.zeros((1, size), np.float32)), np.eye(size, dtype=np.float32)
    inputs = [x, identity, identity, np.zeros(size, np.float32), Variable("float32", (1, size))]
    return write_model([x], [operator("RNN", inputs, Output("float32", (1, size), name="total"))])


def make_residual_model(names=("image", "first", "second", "sum"), bias_error=0.0):
    """Two convolutions and a skip connection. `bias_error` is added to the second one's bias."""
    image = Input(random((1, 8, 8, 4)), name=names[0], signature=(-1, 8, 8, 4))
    results = []
    for seed, name in enumerate(names[1:3]):
        weights, bias = Constant(random((4, 3, 3, 4), seed=seed)), np.full(4, bias_error * seed, np.float32)
        value = Output("float32", (1, 8, 8, 4), name=name)
        source = results[-1] if results else image
        results.append(operator("CONV_2D", [source, weights, bias], value, stride_w=1, stride_h=1))
    return write_model([image], [operator("ADD", results, Output("float32", (1, 8, 8, 4), name=names[3]))])


def make_constant_model(*outputs, input_shape=(1, 10, 10, 3), edit=None):
    """Takes an image and returns `outputs`."""
    image = Input(np.zeros(input_shape, np.uint8))
    return write_model([image], [Constant(np.asarray(output)) for output in outputs], edit=edit)


def make_detector_model(score_count=4, edit=None):
    """Has one anchor and three classes. Its input is their scores, after the background's if `score_count` is 4."""
    scores = Input(np.zeros((1, 1, score_count), np.float32))
    scales = {f"{name}_scale": 1.0 for name in "yxhw"}
    limits = {"max_detections": 1, "max_classes_per_detection": 1, "nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    inputs = [np.zeros((1, 1, 4), np.float32), scores, np.float32([[0.5, 0.5, 1, 1]])]
    outputs = [Output("float32") for _ in range(4)]
    results = operator("TFLite_Detection_PostProcess", inputs, outputs, num_classes=3, **scales, **limits)
    return write_model([scores], results, edit=edit)


def make_model_with_metadata(make_model, inputs=({},), outputs=({},)):
    """Add TFLITE_METADATA to a model. Each tensor is described by the keyword arguments of `write_tensor`."""
    builder, files = flatbuffers.Builder(), {}

    def write_table(offsets=(), **scalars):
        """`offsets` and each of `scalars`, whose names are types, map slots to values."""
        builder.StartObject(8)
        for kind, values in ({"UOffsetTRelative": offsets} | scalars).items():
            for slot, value in dict(values).items():
                getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return builder.EndObject()

    def write_vector(items):
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    def write_union(kind, table):
        return write_table({1: table}, Uint8={0: kind})

    def write_associated_file(kind, text):
        files[name := f"{len(files)}.txt"] = text
        return write_table({0: builder.CreateString(name)}, Uint8={2: kind})

    def write_tensor(mean=None, std=None, labels=None, calibration=None, threshold=None, audio=None, box=None):
        units, associated_files, fields = [], [], {}
        if mean:
            vectors = [builder.CreateNumpyVector(np.float32(values)) for values in (mean, std)]
            units.append(write_union(1, write_table(enumerate(vectors))))
        if calibration:
            transformation, default_score, text = calibration
            units.append(write_union(2, write_table(Uint8={0: transformation}, Float32={1: default_score})))
            associated_files.append(write_associated_file(4, text))
        if threshold is not None:
            units.append(write_union(3, write_table(Float32={0: threshold})))
        if labels:
            associated_files.append(write_associated_file(2, "\n".join(labels)))
        if audio:  # the sample rate and the channel count
            fields[3] = write_union(4, write_table(Uint32=enumerate(audio)))
        if box:
            order, encoding, coordinate_type = box
            order_vector = builder.CreateNumpyVector(np.uint32(order))
            fields[3] = write_union(3, write_table({0: order_vector}, Uint8={1: encoding, 2: coordinate_type}))
        return write_table(fields | {4: write_vector(units), 6: write_vector(associated_files)})

    tensors = [write_vector([write_tensor(**tensor) for tensor in side]) for side in (inputs, outputs)]
    builder.Finish(write_table({3: write_vector([write_table(enumerate(tensors, start=2))])}), b"M001")
    model = io.BytesIO(make_model(edit=attach_metadata(bytes(builder.Output()))))
    with zipfile.ZipFile(model, "a") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return model.getvalue()


def attach_metadata(content):
    def edit(model):
        buffer, entry = fb.BufferT(), fb.MetadataT()
        buffer.data, entry.name, entry.buffer = list(content), "TFLITE_METADATA", len(model.buffers)
        model.buffers.append(buffer)
        model.metadata = [entry]

    return edit
