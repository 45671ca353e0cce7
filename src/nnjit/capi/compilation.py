"""A compilation: its settings, and the compiled model once it is finished."""

import enum
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nnjit import nnapi
from nnjit.api.compiled import CompiledModel
from nnjit.capi.enums import PreferenceCode
from nnjit.capi.errors import BadDataError, BadStateError
from nnjit.nnapi.graph import Operand
from nnjit.support.errors import Error


class Direction(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"


class Compilation:
    def __init__(self, model: nnapi.Model, devices: Sequence[nnapi.Device] = ()) -> None:
        """`devices` is the list passed to createForDevices, and is empty otherwise."""
        self.model = model
        self.preference = PreferenceCode.PREFER_FAST_SINGLE_ANSWER
        self.timeout: float | None = None
        self.cache: Path | None = None
        self.operands = {Direction.INPUT: model.graph.input_operands, Direction.OUTPUT: model.graph.output_operands}
        self._devices = devices
        self._is_finished = False
        self._compiled: CompiledModel | None = None

    def require_unfinished(self) -> None:
        if self._is_finished:
            raise BadStateError("the compilation is already finished")

    def require_one_device(self) -> None:
        if len(self._devices) != 1:
            raise BadDataError(
                f"the compilation needs exactly 1 device from createForDevices, not {len(self._devices)}"
            )

    def finish(self) -> None:
        self.require_unfinished()
        self._is_finished = True
        device = min(self._devices or nnapi.DEVICES, key=nnapi.DEVICES.index)  # DEVICES lists the fastest first
        threads = 1 if self.preference == PreferenceCode.PREFER_LOW_POWER else None
        with nnapi.time_limits(timeout=self.timeout):
            compiled = self.model.compile(threads=threads, backend=device.backend, cache=self.cache or True)
            # Compile now, not in the first execution, whose duration and timeout must not include compilation.
            # As in AOSP, incompatible shapes and invalid options are reported by each execution.
            with suppress(Error):
                compiled.prepare()
        self._compiled = compiled

    def get_compiled_model(self) -> CompiledModel:
        if self._compiled is None:
            raise BadStateError("the compilation failed" if self._is_finished else "the compilation is not finished")
        return self._compiled

    def get_operand(self, direction: Direction, index: int) -> Operand:
        """Return the model's input or output at `index`."""
        operands = self.operands[direction]
        if not 0 <= index < len(operands):
            raise BadDataError(f"{direction.value} index {index} is out of range [0, {len(operands)})")
        return operands[index]


class Burst:
    """A series of executions, one at a time. There is no driver process, so it has no resources to set up."""

    def __init__(self, compilation: Compilation) -> None:
        compilation.get_compiled_model()
        self.compilation = compilation
        self.compute_lock = threading.Lock()
