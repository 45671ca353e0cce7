"""Any target compiles on any host. LLVM aborts the process on an intrinsic that a target lacks."""

from unittest import mock

import numpy as np
import pytest

import nnjit
from fuzzing import layers
from fuzzing.expressions import create_exact_operations
from fuzzing.harness import run_isolated
from fuzzing.networks import DTYPES, draw_network
from fuzzing.sampler import Sampler
from nnjit import prims
from nnjit.artifact.target import ISA_LEVELS, Target
from nnjit.compiler.runtime_library import compile_runtime_library
from nnjit.dispatch import host
from nnjit.dispatch.backends import NativeBackend
from nnjit.ir import INT8, constant
from support import random, x86_emulation
from support.native import check_function, create_model

TARGETS = [Target(architecture, isa) for architecture, levels in ISA_LEVELS.items() for isa in levels]
TARGETS += [Target("x86_64", "avx512", ("avx512vbmi",)), Target("aarch64", "dotprod", system="darwin")]


class Compiled(Exception):
    """Ends a run once its artifact exists."""


def compile_for(target, model, inputs):
    """Return the artifact of a run on `inputs`, without running it."""

    def stop(_, artifact, *__):
        raise Compiled(artifact)

    with (
        mock.patch.object(host, "select_host_target", lambda: target),
        mock.patch.object(NativeBackend, "load_artifact", stop),
        pytest.raises(Compiled) as stopped,
    ):
        model.compile(threads=2).run(*inputs)
    return stopped.value.args[0]


def apply_functions(x):
    functions = prims.exp, prims.log, prims.tanh, prims.logistic, prims.erf, prims.sin, prims.softmax
    return [*(function(x) for function in functions), prims.top_indices(x, 3)]


@pytest.mark.parametrize(
    "target", TARGETS, ids=lambda x: "-".join([x.architecture, x.isa, *x.optional_features, x.system])
)
def test_a_sample_of_graphs_compiles_and_needs_no_library(target):
    def compile_sample():
        sampler, x = Sampler.from_seed(0), random((3, 37))
        cases = [create_exact_operations(sampler, dtype, 67) for dtype in ("uint8", "float16")]
        for index, layer in enumerate(dict.fromkeys(layers.ALL_LAYERS)):
            cases.append(draw_network(sampler, [layer], 1, DTYPES[index % 3], is_dynamic=index % 2))
        samples = [(nnjit.Model(case.program), case.input_sets[0]) for case in cases]
        for model, inputs in [*samples, (create_model(apply_functions, x), [x])]:
            artifact = compile_for(target, model, inputs)
            assert artifact.target == target and not artifact.code.imports

    run_isolated(compile_sample)


@pytest.mark.parametrize("target", [Target("aarch64"), Target("aarch64", system="darwin"), Target("x86_64")], ids=str)
def test_the_runtime_library_compiles(target):
    assert {"nnjit_run", "nnjit_enter"} <= compile_runtime_library(target).exports.keys()


def test_an_unknown_instruction_set_is_an_input_error(monkeypatch):
    with pytest.raises(nnjit.InputError, match="'avx2' for the architecture 'aarch64'"):
        Target("aarch64", "avx2")
    monkeypatch.setenv("NNJIT_ISA", "mmx")
    with pytest.raises(nnjit.InputError, match="NNJIT_ISA is 'mmx'"):
        host.select_host_target()


# Bits from Intel's manual. The words are CPUID 1 ECX, CPUID 7.0 EBX, CPUID 7.0 ECX, CPUID 7.1 EAX and XCR0.
HASWELL = np.array([0x7FFAFBFF, 0x000027AB, 0, 0, 0x07])
SKYLAKE_SERVER = HASWELL | [0, 0xD0030000, 0, 0, 0xE0]
CASCADE_LAKE = SKYLAKE_SERVER | [0, 0, 0x800, 0, 0]
ALDER_LAKE = HASWELL | [0, 0, 0, 0x10, 0]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (HASWELL & [-1, -1, -1, -1, 0x03], Target("x86_64")),  # the system does not save the YMM registers
        (HASWELL, Target("x86_64", "avx2")),
        (SKYLAKE_SERVER, Target("x86_64", "avx2")),
        (ALDER_LAKE, Target("x86_64", "avxvnni")),
        (CASCADE_LAKE, Target("x86_64", "avx512")),
        (CASCADE_LAKE & [-1, -1, -1, -1, 0x07], Target("x86_64", "avx2")),  # nor the ZMM registers
        (CASCADE_LAKE | ALDER_LAKE | [0, 0, 0x2, 0, 0], Target("x86_64", "avx512", ("avx512vbmi",))),
    ],
)
def test_the_best_target_of_a_processor(words, expected):
    assert next(iter(Target("x86_64").list_supported_targets(words.tolist()).values())) == expected


@pytest.mark.parametrize("name", [x for x in x86_emulation.list_runnable_isas() if x in x86_emulation.EMULATED_TARGETS])
def test_emulation_runs_the_kernels_of_its_target(name):
    def multiply(x):
        return [prims.matmul(x, constant(random((32, 64), INT8)))]

    x = random((9, 64), INT8)
    with x86_emulation.use_isa(name):
        check_function(multiply, x)
        steps = create_model(multiply, x).compile().explain(x).steps
    assembly = "".join(step.assembly for step in steps)
    assert "vpdpbusd" in assembly and ("zmm" in assembly) == ("avx512" in name)
