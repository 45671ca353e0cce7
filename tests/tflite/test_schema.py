"""The compact schema agrees with the one that LiteRT generates."""

import re

import pytest
from ai_edge_litert import schema_py_generated as fb

from nnjit.support.flatbuffer import Table
from nnjit.tflite import codes, schema

OPTION_TABLES = {layout.name: (kind, layout) for kind, layout in schema.OPTIONS.values()}
TABLES = [
    *(layout for layout in vars(schema).values() if isinstance(layout, Table)),
    *schema.INDEX_VECTORS.values(),
    *(layout for _, layout in OPTION_TABLES.values()),
]
SLOT_KINDS = {"?": "Bool", "b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32", "q": "Int64", "Q": "Uint64"}


def get_member_names(enumeration):
    members = {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}
    return [members[value] for value in range(len(members))]


class RecordingBuilder:
    """Records the type, slot and default with which generated code writes a field."""

    def __getattr__(self, method):
        def record(slot, _value, default):
            self.written = (method.removeprefix("Prepend").removesuffix("Slot"), slot, default)

        return record


def test_operator_codes_and_tensor_types():
    assert get_member_names(fb.BuiltinOperator) == codes.OPERATORS
    assert [name.lower() for name in get_member_names(fb.TensorType)] == codes.TENSOR_TYPES


@pytest.mark.parametrize("layout", TABLES, ids=lambda layout: layout.name)
def test_slots_types_and_defaults(layout):
    builder = RecordingBuilder()
    for slot, (key, field) in enumerate(layout.slots):
        if field is None:
            continue
        getattr(fb, layout.name + "Add" + re.sub("(?:^|_)(.)", lambda match: match[1].upper(), key))(builder, 0)
        if field.follow:
            assert builder.written == ("UOffsetTRelative", slot, 0), key
        else:
            default = field.names.index(field.default) if field.names else field.default
            assert builder.written == (SLOT_KINDS.get(field.code, "Float32"), slot, default), key


def test_kinds_of_options():
    for name, (kind, _) in OPTION_TABLES.items():
        union = fb.BuiltinOptions if kind < schema.SECOND_UNION else fb.BuiltinOptions2
        assert getattr(union, name) == kind % schema.SECOND_UNION


@pytest.mark.parametrize(
    ("operator", "key", "enumeration"),
    [
        ("CONV_2D", "padding", fb.Padding),
        ("CONV_2D", "fused_activation_function", fb.ActivationFunctionType),
        ("FULLY_CONNECTED", "weights_format", fb.FullyConnectedOptionsWeightsFormat),
        ("LSTM", "kernel_type", fb.LSTMKernelType),
        ("LSH_PROJECTION", "type", fb.LSHProjectionType),
        ("EMBEDDING_LOOKUP_SPARSE", "combiner", fb.CombinerType),
        ("MIRROR_PAD", "mode", fb.MirrorPadMode),
        ("REDUCE_WINDOW", "reduce_function", fb.ReduceWindowFunction),
    ],
)
def test_enumerations(operator, key, enumeration):
    assert list(schema.OPTIONS[operator][1].fields[key].names) == get_member_names(enumeration)
