"""Operands for .tflite models of recurrent layers."""

import itertools

import numpy as np

from support import Constant, Output, Variable, random

GATES = ("input", "forget", "cell", "output")
FEATURES = 7


class Operands:
    """Creates distinct constants. `kind` is "float32", "integer", or the 8-bit type of dynamic-range weights."""

    def __init__(self, kind="float32"):
        self.kind = kind
        self.seeds = itertools.count()

    def make_floats(self, *shape):
        return Constant(random(shape, "float32", -0.6, 0.6, next(self.seeds)))

    def make_weights(self, *shape):
        if self.kind == "float32":
            return self.make_floats(*shape)
        seed = next(self.seeds)
        stored = random(shape, "int8", -127, 127, seed)
        return Constant(stored.view(np.uint8) if self.kind == "uint8" else stored, scale=0.004 + 0.0001 * seed)

    def make_int16_vector(self, size, scale):
        if self.kind != "integer":
            return self.make_floats(size)
        return Constant(random((size,), "int16", seed=next(self.seeds)), scale=scale)

    def make_peephole(self, size):
        return self.make_int16_vector(size, 3e-5) if self.kind == "integer" else self.make_weights(size)

    def make_bias(self, size, max_magnitude=9000):
        if self.kind != "integer":
            return self.make_floats(size)
        return Constant(random((size,), "int32", -max_magnitude, max_magnitude, next(self.seeds)), scale=1e-4)


class LstmCase(Operands):
    """`features` is a string of: coupled, peephole, norm, projection, projection_bias, diagonal."""

    def __init__(self, kind="float32", features="", cells=9, outputs=5):
        super().__init__(kind)
        self.features = features.split()
        self.cells = cells
        self.outputs = outputs if "projection" in self.features else cells

    def make_for_each_gate(self, make, gates=GATES, present=True):
        absent = ("input",) if "coupled" in self.features else ()
        return [make() if present and gate not in absent else None for gate in gates]

    def make_input_weights(self, features=FEATURES):
        return self.make_for_each_gate(lambda: self.make_weights(self.cells, features))

    def make_recurrent_weights(self):
        return (
            self.make_floats(self.cells) if "diagonal" in self.features else self.make_weights(self.cells, self.outputs)
        )

    def make_cell_operands(self):
        """Return inputs 1 to 17."""
        peephole_gates = ("input", "forget", "output")
        return [
            *self.make_input_weights(),
            *self.make_for_each_gate(self.make_recurrent_weights),
            *self.make_for_each_gate(
                lambda: self.make_peephole(self.cells), peephole_gates, "peephole" in self.features
            ),
            *self.make_for_each_gate(
                lambda: self.make_bias(self.cells, 3_000_000 if "norm" in self.features else 9000)
            ),
            self.make_weights(self.outputs, self.cells) if "projection" in self.features else None,
            self.make_bias(self.outputs) if "projection_bias" in self.features else None,
        ]

    def make_norm_weights(self, scale=4e-5):
        return self.make_for_each_gate(
            lambda: self.make_int16_vector(self.cells, scale), present="norm" in self.features
        )

    def make_output(self, make=Output, shape=()):
        return make("int8", shape, scale=0.008, zero_point=-5) if self.kind == "integer" else make("float32", shape)

    def make_states(self, batch, cell_scale=2**-12):
        cell = {"type": "int16", "scale": cell_scale} if self.kind == "integer" else {"type": "float32"}
        return [self.make_output(Variable, (batch, self.outputs)), Variable(shape=(batch, self.cells), **cell)]

    def make_inputs(self, x, batch, cell_scale=2**-12, norm_scale=4e-5):
        """Return the inputs of LSTM or UNIDIRECTIONAL_SEQUENCE_LSTM."""
        return [
            x,
            *self.make_cell_operands(),
            *self.make_states(batch, cell_scale),
            *self.make_norm_weights(norm_scale),
        ]


def make_intermediates():
    """Return the intermediates of an integer LSTM: the gate preactivations and the hidden state."""
    preactivations = [Output("int16", (0,), scale=scale) for scale in (0.0007, 0.0008, 0.0006, 0.0009)]
    return [*preactivations, Output("int8", (0,), scale=0.008, zero_point=-5)]


def get_sequence_shape(time_major, steps=4, batch=3, features=FEATURES):
    return (steps, batch, features) if time_major else (batch, steps, features)
