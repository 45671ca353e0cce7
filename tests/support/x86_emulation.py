"""Runs the AVX-512 and AVX-VNNI kernels on a processor that has only AVX2.

The compiler generates its usual LLVM IR, with the target's vector width, register count, masks and packing. Each
intrinsic that AVX2 lacks then becomes a function with the semantics that Intel's manual gives, and LLVM splits the
wide vectors. `python -m support.x86_emulation ISA SCRIPT [ARGUMENT...]` runs a script that way.
"""

import contextlib
import dataclasses
import functools
import os
import re
import runpy
import sys
from unittest import mock

import numpy as np

from nnjit.artifact.target import Target
from nnjit.compiler.llvm import kernel_cache
from nnjit.compiler.llvm.builder import FunctionBuilder, Vector, concatenate_vectors
from nnjit.compiler.llvm.emission import emit_object
from nnjit.compiler.llvm.isa.x86 import Avx2
from nnjit.dispatch import host
from nnjit.ir import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8
from nnjit.prims import clamp, floor, select


@dataclasses.dataclass(frozen=True)
class EmulatedTarget(Target):
    """It equals no Target, so no cache mixes their code."""


EMULATED_TARGETS = {
    "emulated-avx512": EmulatedTarget("x86_64", "avx512", ("avx512vbmi",)),
    "emulated-avx512-without-vbmi": EmulatedTarget("x86_64", "avx512"),
    "emulated-avxvnni": EmulatedTarget("x86_64", "avxvnni"),
}

_PREFIX = "@llvm.x86.avx512."
_DECLARATION = re.compile(rf"^declare (<.*?>) {re.escape(_PREFIX)}(\S+)\((.*)\)$", re.MULTILINE)
_REGISTER_BARRIER = re.compile(r'call (<.*?>) asm "", "=v,0"\((.*)\)')  # AVX2 has no register for 512 bits
_ROUND_DOWN, _ROUND_AS_SET = 9, 4


def list_runnable_isas():
    """Return the names of the instruction sets that this processor runs, then those that it can emulate."""
    names = list(host.detect_supported_targets())
    return names + [name for name, target in EMULATED_TARGETS.items() if "avx2" in names and target.isa not in names]


@contextlib.contextmanager
def use_isa(name):
    """Make the native back end compile for one of `list_runnable_isas`. Child processes inherit only a real one."""
    if name not in EMULATED_TARGETS:
        with mock.patch.dict(os.environ, NNJIT_ISA=name):
            yield
        return
    with (
        mock.patch.object(host, "select_host_target", lambda: EMULATED_TARGETS[name]),
        mock.patch.object(kernel_cache, "emit_object", _emit_emulated_object),
    ):
        yield


def _emit_emulated_object(source, target):
    emit_object(source, target)  # LLVM must also accept it for the real processor
    declarations = {}

    def define_intrinsic(match):
        f = _build_emulation(*match.groups())
        declarations.update({name: text for name, text in f.declarations.items() if text not in source})
        return f.format_text(f"emulated.{match[2]}")

    body = _DECLARATION.sub(define_intrinsic, source).replace(_PREFIX, "@emulated.")
    body = _REGISTER_BARRIER.sub(r"bitcast \2 to \1", body)
    return emit_object("\n".join([*declarations.values(), body]), Target("x86_64", "avx2", system=target.system))


@functools.cache
def _build_emulation(result_type, name, parameter_types):
    f = FunctionBuilder(Avx2(), "", result_type)
    for index, text in enumerate(parameter_types.split(", ")):
        lanes, element = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", text).groups()
        dtype = FLOAT32 if element == "float" else np.dtype(f"int{element[1:]}")
        f.parameters.append(Vector(f, f"%p{index}", dtype, int(lanes or 1)))
    operation = name.rsplit(".", 1)[0]
    assert operation in _EMULATIONS, f"add an emulation of {_PREFIX}{name} to {__name__}"
    f.emit_return(_EMULATIONS[operation](*f.parameters))
    return f


def _apply_to_halves(intrinsic, dtype, *operands):
    """Apply an AVX2 instruction that, like its AVX-512 form, works within each 128 bits."""
    f, lanes = operands[0].f, operands[0].lanes // 2
    halves = [[x.part(start, lanes) for x in operands] for start in (0, lanes)]
    return concatenate_vectors([f.call(f"llvm.x86.{intrinsic}", dtype, 32 // dtype.itemsize, *own) for own in halves])


def _add_products(total, a, b):
    products = a.cast(INT32) * b.cast(INT32)
    count = products.lanes // total.lanes
    return sum((products.shuffle(range(first, products.lanes, count)) for first in range(count)), total)


def _permute_two_tables(low, index, high):
    table = index.f.allocate_stack(128)
    table.store(low)
    (table + 64).store(high)
    return index.f.isa.gather(table, index.cast(INT32) & (2 * index.lanes - 1), low.dtype)


def _trap_unless(condition):
    """Only the masks and rounding modes that the compiler uses are emulated."""
    with condition.f.if_then(~condition):
        condition.f.call_void("llvm.trap")


def _multiply_add_rounding_down(a, b, c, rounding):
    _trap_unless(rounding.equal(_ROUND_DOWN))
    product, addend = a.cast(FLOAT64) * b.cast(FLOAT64), c.cast(FLOAT64)  # both exact
    total = product + addend
    rounded_addend = total - product
    error = (product - (total - rounded_addend)) + (addend - rounded_addend)  # Knuth's TwoSum
    nearest = total.cast(FLOAT32)
    bits, is_too_large = nearest.view(INT32), nearest.cast(FLOAT64) - total > error
    predecessor = select(bits > 0, bits - 1, (bits | -(2**31)) + 1)
    return select(is_too_large, predecessor, bits).view(FLOAT32)


def _convert_to_integer(x, _, mask, rounding):
    _trap_unless(mask.equal(-1) & (rounding.equal(_ROUND_DOWN) | rounding.equal(_ROUND_AS_SET)))
    return _apply_to_halves("avx.cvt.ps2dq.256", INT32, select(rounding.equal(_ROUND_DOWN), floor(x), x))


def _scale_by_power(x, exponent, _, mask, rounding):
    _trap_unless(mask.equal(-1) & rounding.equal(_ROUND_AS_SET))
    power = ((clamp(floor(exponent), -400, 400).cast(INT64) + 1023) << 52).view(FLOAT64)
    limit = select(exponent < 0, 0, exponent)  # the power of an infinite exponent, which overrides even a NaN
    special = select(x.equal(x) | ~exponent.equal(exponent), x * limit, limit)
    return select(abs(exponent) < np.inf, (x.cast(FLOAT64) * power).cast(FLOAT32), special)


_EMULATIONS = {
    "packssdw": functools.partial(_apply_to_halves, "avx2.packssdw", INT16),
    "packsswb": functools.partial(_apply_to_halves, "avx2.packsswb", INT8),
    "packuswb": functools.partial(_apply_to_halves, "avx2.packuswb", INT8),
    "pshuf.b": functools.partial(_apply_to_halves, "avx2.pshuf.b", INT8),
    "vpdpbusd": lambda total, a, b: _add_products(total, a.view(UINT8), b),
    "vpdpwssd": _add_products,
    "vpermi2var.d": _permute_two_tables,
    "vpermi2var.qi": _permute_two_tables,
    "vfmadd.ps": _multiply_add_rounding_down,
    "mask.cvtps2dq": _convert_to_integer,
    "mask.scalef.ps": _scale_by_power,
}

if __name__ == "__main__":
    _, isa, *sys.argv = sys.argv
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    with use_isa(isa):
        runpy.run_path(sys.argv[0], run_name="__main__")
