"""Calls of the NNAPI builder as 32-bit words, so that any bytes decode to calls, and can be mutated like a file."""

import numpy as np

from nnjit import nnapi
from nnjit.nnapi.graph import Lifetime

OPERAND, VALUE, OMIT, CHANNELS, REFER, OPERATION, IDENTIFY, FINISH = range(8)


def encode_calls(graph):
    """Return the calls that build a finished model's graph, after those of the graphs that it refers to."""
    words = []
    _encode_graph(graph, words, [])
    return np.array(words, np.int64).astype(np.int32).tobytes()


def _encode_graph(graph, words, finished):
    for operand in graph.operands:
        if operand.lifetime == Lifetime.MODEL:
            _encode_graph(operand.model, words, finished)
    for index, operand in enumerate(graph.operands):
        words += [
            OPERAND,
            operand.type,
            *_prefix_count(operand.dims),
            *_convert_to_bits([operand.scale]),
            operand.zero_point,
        ]
        if operand.channels:
            words += [CHANNELS, index, operand.channels.dim, *_prefix_count(_convert_to_bits(operand.channels.scales))]
        if operand.lifetime == Lifetime.CONSTANT:
            data = operand.value.tobytes()
            words += [
                VALUE,
                index,
                -len(data) % 4,
                *_prefix_count(np.frombuffer(data + bytes(-len(data) % 4), np.int32)),
            ]
        elif operand.lifetime == Lifetime.NO_VALUE:
            words += [OMIT, index]
        elif operand.lifetime == Lifetime.MODEL:
            words += [REFER, index, finished.index(id(operand.model))]
    for operation in graph.operations:
        words += [OPERATION, operation.type, *_prefix_count(operation.inputs), *_prefix_count(operation.outputs)]
    words += [IDENTIFY, *_prefix_count(graph.inputs), *_prefix_count(graph.outputs), FINISH]
    finished.append(id(graph))


def _prefix_count(numbers):
    return [len(numbers), *numbers]


def _convert_to_bits(floats):
    return np.array(floats, np.float32).view(np.int32).tolist()


def _convert_to_floats(bits):
    return np.array(bits, np.int32).view(np.float32).tolist()


def replay_calls(data):
    """Return the last model that the calls finish, or else the unfinished one."""
    words = np.frombuffer(data, np.int32, len(data) // 4).tolist()[::-1]
    model, finished = nnapi.Model(), []

    def read_word():
        return words.pop() if words else 0

    def read_list():
        return [read_word() for _ in range(min(read_word(), len(words)))]

    def set_value():
        index, surplus, data = read_word(), read_word() % 4, np.array(read_list(), np.int32).tobytes()
        model.set_operand_value(index, data[: len(data) - surplus])

    calls = {
        OPERAND: lambda: model.add_operand(read_word(), read_list(), _convert_to_floats([read_word()])[0], read_word()),
        VALUE: set_value,
        OMIT: lambda: model.set_operand_value(read_word(), None),
        CHANNELS: lambda: model.set_operand_channel_scales(read_word(), read_word(), _convert_to_floats(read_list())),
        REFER: lambda: model.set_operand_model(read_word(), [*finished, model][read_word() % (len(finished) + 1)]),
        OPERATION: lambda: model.add_operation(read_word(), read_list(), read_list()),
        IDENTIFY: lambda: model.identify_inputs_and_outputs(read_list(), read_list()),
    }
    while words:
        if call := calls.get(read_word() % 8):
            call()
        else:
            model.finish()
            finished.append(model)
            model = nnapi.Model()
    return finished[-1] if finished else model
