"""Reading .tflite files: every way to store a constant, and files that are damaged."""

import contextlib
import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb
from flatbuffers import flexbuffers

import nnjit
from nnjit.tflite import constants, flexbuffer, read_model
from nnjit.tflite.records import TensorRecord
from support import (
    Constant,
    Input,
    Output,
    Subgraph,
    check_model,
    check_operator,
    operator,
    random,
    write_model,
    write_operator_model,
)
from support.sparse import make_sparse_constant
from support.writer import make_table


def write_reshape_model(edit=None, **arguments):
    x = Input(random((2, 3), "int8"), scale=0.5, zero_point=1, name="x")
    y = operator("RESHAPE", [x, [3, 2]], Output("int8", (3, 2), scale=0.5, zero_point=1, name="y"))
    return write_model([x], [y], edit=edit, **arguments)


def load_constant(constant):
    return nnjit.load(write_model([], [constant])).outputs[0].data


def test_records():
    def add_metadata(model):
        model.buffers.append(make_table(fb.BufferT, data=list(b"hello")))
        model.metadata = [make_table(fb.MetadataT, name="note", buffer=len(model.buffers) - 1)]

    model = nnjit.load(write_reshape_model(add_metadata, signatures={"serve": None}))
    (x,) = model.inputs
    assert (x.name, x.dtype, x.shape, x.quantization) == ("x", np.int8, (2, 3), nnjit.Quantization((0.5,), (1,)))
    assert model.program.metadata == {"note": b"hello"}
    assert model.program.signatures["serve"][1:] == ({"x": 0}, {"y": 2})


def test_weights_are_views_of_the_file():
    data = write_model([], [Constant(random((64, 64)))])
    assert np.shares_memory(nnjit.load(data).outputs[0].data, np.frombuffer(data, np.uint8))


@pytest.mark.parametrize(("type", "low", "high"), [("int4", -8, 7), ("uint4", 0, 15), ("int2", -2, 1)])
def test_packed_integers(type, low, high):
    values = random((3, 7), "int8", low, high)
    np.testing.assert_array_equal(load_constant(Constant(values, type)), values)


def test_strings():
    values = np.array([[b"", b"a\0b"], [b"\xff", b"last"]], object)
    np.testing.assert_array_equal(load_constant(Constant(values)), values)


@pytest.mark.parametrize("type", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_value_of_the_small_float_types(type):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), type))
    bits = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    decoded = constants.decode(TensorRecord("", type, bits.shape, data=bits.view(np.uint8)))
    np.testing.assert_array_equal(decoded, bits.view(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(
    ("shape", "block", "index_type"),
    [((5, 7), None, "Uint8"), ((4, 8), (1, 4), "Uint16"), ((4, 1, 2, 6), (2, 1, 1, 3), "Int32")],
)
def test_sparse_weights(backend, dtype, shape, block, index_type):
    dense = random(shape, dtype) * (random(shape) > 1.2)
    (result,) = check_operator("DENSIFY", [make_sparse_constant(dense, block, index_type)], Output(dtype), backend)
    np.testing.assert_array_equal(result, dense)


def test_bfloat16_between_operators(backend):
    x = Input(np.float32([*random((50,)), 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -np.inf, np.nan]))
    narrow = operator("CAST", [x], Output("bfloat16"))
    wide = operator("CAST", [operator("TANH", [narrow], Output("bfloat16"))], Output("float32"))
    check_model(
        write_model([x], [operator("CAST", [narrow], Output("float32")), wide]), [x.value], backend, tolerance=0
    )


def test_sparse_weights_count_against_the_tensor_limit():
    weights = make_sparse_constant(np.eye(2, dtype=np.float32))
    weights.shape = (2, 2**30)
    with pytest.raises(nnjit.LimitError, match="NNJIT_MAX_TENSOR_BYTES"):
        load_constant(weights)


def test_buffers_after_the_flatbuffer():
    values, offset = random((5,)), 1024

    def move_buffer_to_end(model):
        model.buffers[1] = make_table(fb.BufferT, offset=offset, size=values.nbytes)

    data = write_model([], [Constant(values)], edit=move_buffer_to_end).ljust(offset, b"\0") + values.tobytes()
    np.testing.assert_array_equal(nnjit.load(data).outputs[0].data, values)
    with pytest.raises(nnjit.InvalidModelError, match="truncated"):
        nnjit.load(data[:-1])


def make_field_setter(path, value):
    def edit(model):
        *steps, last = path.split(".")
        for step in steps:
            model = model[int(step)] if step.isdigit() else getattr(model, step)
        setattr(model, last, value)

    return edit


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("subgraphs", [], "no subgraph"),
        ("subgraphs.0.inputs", [9], "refers to tensor 9"),
        ("subgraphs.0.inputs", [], r"RESHAPE \(operator 0\) reads tensor 0 \('x'\) before"),
        ("subgraphs.0.operators.0.opcodeIndex", 4, "operator code 4"),
        ("subgraphs.0.operators.0.inputs", [-2], "tensor -2"),
        ("subgraphs.0.operators.0.inputs", [0, 1, 1], "has 3 inputs"),
        ("subgraphs.0.operators.0.outputs", [0], "already has a value"),
        ("subgraphs.0.tensors.0.shape", [2, -3], "negative size"),
        ("subgraphs.0.tensors.1.shape", [3], "need 12 bytes, but the buffer has 8"),
        ("subgraphs.0.tensors.1.buffer", 7, "buffer 7"),
        ("subgraphs.0.tensors.1.isVariable", True, "is a variable, so it cannot have constant data"),
        ("subgraphs.0.tensors.0.quantization.zeroPoint", [2**31], "2147483648 does not fit in int32"),
        ("subgraphs.0.tensors.0.quantization.zeroPoint", [0, 0], "1 scales but 2 zero points"),
        ("subgraphs.0.tensors.0.quantization.zeroPoint", None, "1 scales but 0 zero points"),
        ("subgraphs.0.operators.0.outputs", [-1], "tensor -1"),
    ],
)
def test_invalid_fields(path, value, message):
    with pytest.raises(nnjit.InvalidModelError, match=message):
        nnjit.load(write_reshape_model(make_field_setter(path, value)))


@pytest.mark.parametrize("data", [b"", b"TFL3", b"\x89PNG\r\n\x1a\n" + bytes(64)])
def test_not_a_model(data):
    with pytest.raises(nnjit.InvalidModelError, match=r"not a \.tflite model"):
        nnjit.load(data)


def test_truncated_anywhere():
    data = write_reshape_model().rstrip(b"\0")
    for size in range(8, len(data)):
        with pytest.raises(nnjit.InvalidModelError, match="truncated"):
            nnjit.load(data[:size])


@pytest.mark.parametrize("byte", [0, 1, 0x80, 0xFF])
def test_any_byte_changed_gives_a_model_or_an_error(byte):
    weights = make_sparse_constant(np.eye(4, dtype=np.int8), (1, 2), scale=[0.5] * 4)
    data, _ = write_operator_model("DENSIFY", [weights], Output("int8"))
    loaded_count = 0
    for position in range(len(data)):
        with contextlib.suppress(nnjit.Error):
            loaded_count += bool(nnjit.load(data[:position] + bytes([byte]) + data[position + 1 :]))
    assert 0 < loaded_count < len(data)


def test_tables_that_alias_are_rejected():
    """Every entry of the list of tensors is made to point at the one with a long name."""
    tensors = [Input(0, name="n" * 50_000), *(Input(0) for _ in range(200))]
    data = bytearray(write_model(tensors, []))
    table = fb.Model.GetRootAs(data).Subgraphs(0)._tab
    start = table.Vector(table.Offset(4))
    (first,) = struct.unpack_from("<I", data, start)
    struct.pack_into("<201I", data, start, *(first - 4 * n for n in range(201)))
    with pytest.raises(nnjit.InvalidModelError, match="offsets alias the same data"):
        read_model(bytes(data))


def test_everything_unsupported_is_listed_at_once():
    x = Input(random((2,)))
    inner = Input(x.value)
    branch = Subgraph([inner], [operator("STABLEHLO_CUSTOM_CALL", [inner], Output("float32"))])
    outputs = [
        operator("FlexErf", [x], Output("float32")),
        operator("Mystery", [x], Output("float32")),
        operator("DENSIFY", [[1, 2]], Output("int32")),
        operator("IF", [True, x], Output("float32"), then_subgraph_index=branch, else_subgraph_index=branch),
    ]
    with pytest.raises(nnjit.UnsupportedError) as caught:
        nnjit.load(write_model([x], outputs))
    assert str(caught.value).splitlines()[1:] == [
        "  the Flex operator 'FlexErf', which needs TensorFlow (operator 0)",
        "  the custom operator 'Mystery', which is not registered (operator 1)",
        "  DENSIFY with input 0 of type int32 (operator 2)",
        "  STABLEHLO_CUSTOM_CALL (operator 0 of subgraph 1)",
    ]


def test_flexbuffers():
    options = {"a": 1, "b": [1.5, "text", True], "c": {"d": None}}
    data = bytes(flexbuffers.Dumps(options))
    assert flexbuffer.read_map(data) == options
    for position in range(len(data)):
        for byte in (0, 7, 0xFF):
            with contextlib.suppress(nnjit.InvalidModelError):
                assert isinstance(flexbuffer.read_map(data[:position] + bytes([byte]) + data[position + 1 :]), dict)


def test_surplus_omitted_inputs_are_ignored(backend):
    check_operator("MIRROR_PAD", [Input(random((4,))), [[1, 2]], None], Output("float32"), backend)


@pytest.mark.parametrize("path", ["signatureDefs.0.subgraphIndex", "signatureDefs.0.inputs.0.tensorIndex"])
def test_dangling_signature_is_dropped(path):
    model = nnjit.load(write_reshape_model(make_field_setter(path, 9), signatures={"stale": None, "valid": None}))
    assert list(model.program.signatures) == ["valid"]


def test_dangling_metadata_is_dropped():
    data = write_reshape_model(make_field_setter("metadata", [make_table(fb.MetadataT, name="note", buffer=9)]))
    assert nnjit.load(data).program.metadata == {}


def test_shape_signature_marks_only_its_dynamic_axes():
    x = Input(random((2, 3)), signature=[-1, 3])
    assert nnjit.load(write_model([x], [x])).inputs[0].shape == (None, 3)
