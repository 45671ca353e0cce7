"""Writes .tflite models with LiteRT's generated schema classes, independently of nnjit's reader."""

import itertools
import re
import struct

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb
from flatbuffers import flexbuffers

from nnjit.tflite.schema import OPTIONS, SECOND_UNION

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_creation_order = itertools.count()


class Tensor:
    """A list of scales quantises along `axis`. With a block size or shape, the scales are a tensor of their own."""

    value = None
    producer = None

    def __init__(
        self,
        type,
        shape=(),
        *,
        scale=None,
        zero_point=0,
        axis=0,
        block_size=0,
        block_shape=None,
        name=None,
        signature=None,
        sparsity=None,
    ):
        self.type = type if isinstance(type, str) else np.dtype(type).name
        self.shape, self.signature, self.name = shape, signature, name
        self.scale, self.zero_point, self.axis, self.block_size = scale, zero_point, axis, block_size
        self.block_shape, self.sparsity = block_shape, sparsity


class Output(Tensor):
    """A tensor that an operator writes. Most operators infer its shape, so the shape is optional."""


class _TensorWithValue(Tensor):
    def __init__(self, value, type=None, shape=None, **details):
        """Plain Python numbers become int32 or float32. `type` may also be int4, uint4, int2 or string."""
        self.value = np.asarray(value)
        if type not in (None, "string", *PACKED_BITS):
            self.value = np.asarray(value, type)
        elif not isinstance(value, np.ndarray | np.generic):
            self.value = np.asarray(value, {"i": np.int32, "f": np.float32}.get(self.value.dtype.kind))
        type = type or ("string" if self.value.dtype.kind in "OS" else self.value.dtype)
        super().__init__(type, self.value.shape if shape is None else shape, **details)


class Input(_TensorWithValue):
    """A model input, with the value to test it on."""


class Constant(_TensorWithValue):
    """A tensor stored in the model."""


class Variable(Tensor):
    """The state of a recurrent operator."""


class Operator:
    def __init__(self, kind, inputs, outputs, intermediates, version, custom_options, options):
        self.kind, self.outputs, self.intermediates = kind, outputs, intermediates
        self.inputs = [item if item is None or isinstance(item, Tensor) else Constant(item) for item in inputs]
        self.version, self.custom_options, self.options = version, custom_options, options
        self.order = next(_creation_order)


class Subgraph:
    """The operators that `outputs` depend on and those in `effects`, in creation order."""

    def __init__(self, inputs, outputs, effects=()):
        self.inputs, self.outputs = inputs, outputs
        visited, pending = set(), [*effects, *(tensor.producer for tensor in outputs)]
        while pending:
            if (producer := pending.pop()) and producer not in visited:
                visited.add(producer)
                pending += [tensor.producer for tensor in producer.inputs if tensor]
        self.operators = sorted(visited, key=lambda producer: producer.order)


def operator(kind, inputs, outputs, /, *, intermediates=(), version=1, custom_options=None, **options):
    """Apply an operator and return `outputs`: one Output or a list. Without outputs, return an effect.

    Among the inputs, None is an omitted tensor and an array or list is a constant. Options have the schema's names;
    an enumeration is given by name and a subgraph as a Subgraph. A `kind` that is not built in is a custom operator,
    whose options go into a FlexBuffers map unless `custom_options` gives their bytes.
    """
    output_list = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    node = Operator(kind, inputs, output_list, intermediates, version, custom_options, options)
    for tensor in output_list:
        tensor.producer = node
    return outputs or node


def make_output_like(tensor):
    """Return an Output with the type and the quantisation of `tensor`."""
    return Output(tensor.type, scale=tensor.scale, zero_point=tensor.zero_point)


def make_variable_handle(name="total"):
    return operator("VAR_HANDLE", [], Output("resource"), shared_name=name)


def write_operator_model(kind, inputs, outputs, /, **options):
    """Return a model of one operator, and the values of its inputs."""
    operator(kind, inputs, outputs, **options)
    model_inputs = list(dict.fromkeys(tensor for tensor in inputs if isinstance(tensor, Input)))
    return write_model(model_inputs, [outputs] if isinstance(outputs, Tensor) else outputs), [
        tensor.value for tensor in model_inputs
    ]


def write_model(inputs, outputs, effects=(), *, signatures=None, edit=None):
    """Return the bytes of a model.

    `signatures` maps keys to Subgraphs whose inputs and outputs have names, or to None for the main one.
    `edit` may change the schema's ModelT before it is packed.
    """
    writer = _ModelWriter()
    main = Subgraph(inputs, outputs, effects)
    writer.add_subgraph(main)
    for key, subgraph in (signatures or {}).items():
        writer.add_signature(key, subgraph or main)
    if edit:
        edit(writer.model)
    return pack_model(writer.model)


def pack_model(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def make_table(cls, **fields):
    table = cls()
    for name, value in fields.items():
        attribute = re.sub("_(.)", lambda match: match[1].upper(), name)
        assert hasattr(table, attribute), f"{cls.__name__} has no field {name}"
        setattr(table, attribute, value)
    return table


def _serialize_data(tensor):
    value = tensor.value.ravel()
    if tensor.type == "string":
        ends = np.cumsum([4 * (value.size + 2), *map(len, value)])
        return struct.pack(f"<{value.size + 2}i", value.size, *ends) + b"".join(value)
    if bits := PACKED_BITS.get(tensor.type):
        digits = np.unpackbits(value.astype(np.uint8)[:, None], axis=1, count=bits, bitorder="little")
        return np.packbits(digits, bitorder="little").tobytes()
    return value.tobytes()


class _AlignedBuffer(fb.BufferT):
    """LiteRT's kernels expect the alignment that the schema asks for and the generated code ignores."""

    def Pack(self, builder):
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class _ModelWriter:
    def __init__(self):
        self.model = make_table(
            fb.ModelT, version=3, operator_codes=[], subgraphs=[], buffers=[fb.BufferT()], signature_defs=[]
        )
        self.subgraphs = {}
        self.codes = {}

    def add_subgraph(self, subgraph):
        if subgraph not in self.subgraphs:
            self.subgraphs[subgraph] = len(self.model.subgraphs)
            packed = make_table(fb.SubGraphT, tensors=[])
            self.model.subgraphs.append(packed)
            tensor_indices = {None: -1}
            packed.inputs = self._add_tensors(subgraph.inputs, packed, tensor_indices)
            packed.operators = [self._pack_operator(node, packed, tensor_indices) for node in subgraph.operators]
            packed.outputs = self._add_tensors(subgraph.outputs, packed, tensor_indices)
        return self.subgraphs[subgraph]

    def add_signature(self, key, subgraph):
        index = self.add_subgraph(subgraph)
        signature = make_table(fb.SignatureDefT, signature_key=key, subgraph_index=index)
        for side in ("inputs", "outputs"):
            pairs = zip(getattr(subgraph, side), getattr(self.model.subgraphs[index], side), strict=True)
            setattr(
                signature,
                side,
                [make_table(fb.TensorMapT, name=item.name, tensor_index=position) for item, position in pairs],
            )
        self.model.signatureDefs.append(signature)

    def _add_tensors(self, tensors, subgraph, tensor_indices):
        for tensor in tensors:
            if tensor not in tensor_indices:
                quantization = self._pack_quantization(tensor, subgraph, tensor_indices)
                tensor_indices[tensor] = len(subgraph.tensors)
                subgraph.tensors.append(self._pack_tensor(tensor, tensor_indices[tensor], quantization))
        return [tensor_indices[tensor] for tensor in tensors]

    def _pack_tensor(self, tensor, index, quantization):
        packed = make_table(
            fb.TensorT,
            name=tensor.name or f"t{index}",
            type=getattr(fb.TensorType, tensor.type.upper()),
            shape=list(tensor.shape),
            shape_signature=tensor.signature,
            is_variable=isinstance(tensor, Variable),
            quantization=quantization,
            sparsity=tensor.sparsity,
        )
        if isinstance(tensor, Constant):
            packed.buffer = len(self.model.buffers)
            self.model.buffers.append(make_table(_AlignedBuffer, data=np.frombuffer(_serialize_data(tensor), np.uint8)))
        return packed

    def _pack_quantization(self, tensor, subgraph, tensor_indices):
        if tensor.scale is None:
            return None
        packed = make_table(fb.QuantizationParametersT, quantized_dimension=tensor.axis)
        if tensor.block_size or tensor.block_shape:
            parts = [Constant(tensor.scale), Constant(tensor.zero_point) if np.ndim(tensor.zero_point) else None]
            scales, zero_points = self._add_tensors(parts, subgraph, tensor_indices)
            packed.detailsType = fb.QuantizationDetails.BlockwiseQuantization
            sizes = {"block_size": tensor.block_size, "block_shape": tensor.block_shape}
            packed.details = make_table(fb.BlockwiseQuantizationT, scales=scales, zero_points=zero_points, **sizes)
        else:
            packed.scale = np.ravel(tensor.scale).astype(np.float32)
            packed.zeroPoint = np.broadcast_to(tensor.zero_point, packed.scale.shape).astype(np.int64)
        return packed

    def _pack_operator(self, node, subgraph, tensor_indices):
        packed = make_table(fb.OperatorT, opcode_index=self._add_operator_code(node.kind, node.version))
        for side in ("inputs", "outputs", "intermediates"):
            setattr(packed, side, self._add_tensors(getattr(node, side), subgraph, tensor_indices))
        if not hasattr(fb.BuiltinOperator, node.kind):
            packed.customOptions = list(node.custom_options or flexbuffers.Dumps(node.options))
        elif node.kind in OPTIONS:
            kind, layout = OPTIONS[node.kind]
            values = {key: self._pack_option(layout.fields[key], value) for key, value in node.options.items()}
            options = make_table(getattr(fb, f"{layout.name}T"), **values)
            if node.kind == "STABLEHLO_COMPOSITE":
                options.compositeAttributes = list(flexbuffers.Dumps({}))
            if kind < SECOND_UNION:
                packed.builtinOptionsType, packed.builtinOptions = kind, options
            else:
                packed.builtinOptions2Type, packed.builtinOptions2 = kind - SECOND_UNION, options
        else:
            assert not node.options, f"{node.kind} has no options"
        return packed

    def _pack_option(self, field, value):
        if isinstance(value, Subgraph):
            return self.add_subgraph(value)
        if isinstance(value, list) and value and isinstance(value[0], Subgraph):
            return list(map(self.add_subgraph, value))
        return field.names.index(value) if field.names and isinstance(value, str) else value

    def _add_operator_code(self, kind, version):
        if (kind, version) not in self.codes:
            self.codes[kind, version] = len(self.codes)
            builtin_code = getattr(fb.BuiltinOperator, kind, fb.BuiltinOperator.CUSTOM)
            code = make_table(
                fb.OperatorCodeT, builtin_code=builtin_code, deprecated_builtin_code=min(builtin_code, 127)
            )
            code.version = version
            code.customCode = kind if builtin_code == fb.BuiltinOperator.CUSTOM else None
            self.model.operatorCodes.append(code)
        return self.codes[kind, version]
