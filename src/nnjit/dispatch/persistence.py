"""Stores a program that is a single stage in the disk cache, so that a later process neither parses nor compiles it."""

import ast
import itertools
from collections.abc import Hashable, Iterator

import numpy as np

from nnjit.artifact.serialization import ArchiveReader, ArchiveWriter
from nnjit.artifact.stage import StageInterface, StateInput
from nnjit.dispatch.backends import NativeBackend, Stage
from nnjit.ir import TensorType
from nnjit.jit.cache import make_key
from nnjit.runtime.executable import NativeExecutable
from nnjit.runtime.state import StateEntries
from nnjit.support import limits

_MAX_STORED_VARIANTS = 8  # for one key


class StageStore:
    def __init__(self, backend: NativeBackend, program_id: str) -> None:
        self._backend = backend
        settings = (
            backend.target,
            backend.thread_count,
            backend.is_relaxed,
            [x.value for x in limits.COMPILE_TIME_LIMITS],
        )
        self._key_parts = "stage", program_id, settings
        self._variant_counts: dict[Hashable, int] = {}

    def load_stages(self, input_key: Hashable) -> Iterator[tuple[Stage, StateEntries]]:
        """Yield the stored variants that have not been loaded yet, each with the model's initial state."""
        for index in itertools.count(self._variant_counts.get(input_key, 0)):
            if (content := self._backend.cache.read(make_key(self._key_parts, input_key, index))) is None:
                return
            reader = ArchiveReader(content)
            header = reader.header
            if not (artifact := reader.read_artifact(header["artifact"], self._backend.target, self._backend.weights)):
                return
            initial_keys, input_keys, output_keys = ast.literal_eval(header["keys"]) if header["keys"] else ((), (), ())
            state_inputs = [
                StateInput(
                    TensorType(np.dtype(dtype), tuple(shape)), initial and reader.read_array(initial), is_updated
                )
                for dtype, shape, initial, is_updated in header["state inputs"]
            ]
            contents = {position: bytes.fromhex(text) for position, text in header["contents"]}
            stop, inputs, outputs, has_unpredictable_sizes = header["tensors"]
            state = dict(zip(input_keys, state_inputs, strict=True))
            interface = StageInterface(
                stop,
                True,
                tuple(inputs),
                tuple(outputs),
                state,
                tuple(output_keys),
                contents,
                {},
                frozenset(),
                has_unpredictable_sizes,
            )
            self._variant_counts[input_key] = index + 1
            initial_state = dict(zip(initial_keys, map(reader.read_array, header["initial state"]), strict=True))
            yield Stage(interface, self._backend.load_artifact(artifact, interface)), initial_state

    def save_stage(self, input_key: Hashable, stage: Stage, initial_state: StateEntries) -> None:
        (interface, executable), index = stage, self._variant_counts.get(input_key, 0)
        assert isinstance(executable, NativeExecutable)
        artifact, writer = executable.artifact, ArchiveWriter()
        # NumPy cannot recreate an extension dtype, such as bfloat16, from its name.
        dtypes = [
            getattr(x, "dtype", np.dtype(object))
            for x in (*initial_state.values(), *artifact.inputs, *artifact.outputs)
        ]
        if (
            index >= _MAX_STORED_VARIANTS
            or any(x.kind in "OV" for x in dtypes)
            or not all(x.key for x in artifact.segments[1:])
        ):
            return
        keys = [list(initial_state), list(interface.state_inputs), list(interface.state_outputs)]
        header = {
            "artifact": writer.add_artifact(artifact),
            "tensors": [interface.stop, interface.inputs, interface.outputs, interface.has_unpredictable_sizes],
            "keys": repr(keys) if any(keys) else None,
            "initial state": list(map(writer.add_array, initial_state.values())),
            "state inputs": [
                [dtype.str, shape, None if initial is None else writer.add_array(initial), is_updated]
                for (dtype, shape), initial, is_updated in interface.state_inputs.values()
            ],
            "contents": [(position, contents.hex()) for position, contents in interface.specialized_contents.items()],
        }
        self._backend.cache.write(make_key(self._key_parts, input_key, index), writer.finish(header))
        self._variant_counts[input_key] = index + 1
