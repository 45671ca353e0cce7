"""The exported files as compilers, linkers and other versions of Python see them."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from export_support import (
    AARCH64,
    STRICT_FLAGS,
    assert_equal_arrays,
    build_client,
    export_model,
    import_module,
    require_programs,
    run_client,
    run_program,
    write_accumulator_model,
    write_convolution_model,
    write_where_model,
)

import nnjit
from nnjit.artifact.target import Target
from nnjit.cli.app import run_command
from nnjit.compiler.llvm.emission import emit_assembly
from nnjit.export.targets import TRIPLES, list_cpus, select_targets
from support import Input, Output, Subgraph, operator, random, write_model, write_operator_model

ROOT = Path(__file__).parents[2]
ANDROID = "aarch64-linux-android"

# Android's C library has had each of these since API level 21, the first with AArch64.
BIONIC_FUNCTIONS = """arc4random_buf calloc clock_gettime free getauxval getpid madvise malloc memcpy memset
    posix_memalign pthread_cond_broadcast pthread_cond_init pthread_cond_wait pthread_create pthread_join
    pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock sched_getaffinity sched_yield snprintf"""

UNUSUAL_NAMES = [
    'a */ #error "comment" /* b',
    "trigraphs ??/ ???= ??)",
    'quote " \\" \\',
    "line\nbreak\r\n#error directive",
    "{{ 7 * 7 }} %s '''\"\"\"",
    "été \u202e 猫 \x1b[31m7",
    "",
]


def list_symbols(path, *flags):
    return set(run_program("nm", "--format=just-symbols", *flags, path).decode().split()) - {"functions.o:", "model.o:"}


@pytest.mark.parametrize("compiler", [["cc", "-std=c99", "-x", "c"], ["c++", "-std=c++11", "-x", "c++"]])
def test_names_from_the_model_stay_text(tmp_path, compiler):
    inputs = [Input(random((2,)), name=name) for name in UNUSUAL_NAMES]
    subgraphs = {key: Subgraph(inputs[:1], inputs[:1]) for key in [*UNUSUAL_NAMES[:-1], "count", "a-b", "a_b", "7"]}

    def clear_last_name(model):
        model.subgraphs[0].tensors[len(inputs) - 1].name = ""

    export_model(write_model(inputs, inputs, signatures=subgraphs, edit=clear_last_name), tmp_path)
    (source := tmp_path / "names.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        #include "model.h"
        int main(void) {
            for (int index = 0; index < MODEL_MAIN_INPUT_COUNT; index++)
                printf("%s%c", model_get_signature_info(MODEL_SIGNATURE_MAIN)->inputs[index].name, 0);
            for (int index = 1; model_get_signature_info(index); index++)
                printf("%s%c", model_get_signature_info(index)->key, 0);
            return !model_is_supported();
        }""")
    libraries = ["-x", "none", tmp_path / "libmodel.a", "-pthread"]
    run_program(*compiler, *STRICT_FLAGS, "-trigraphs", source, *libraries, "-o", tmp_path / "names")
    assert run_program(tmp_path / "names").decode().split("\0")[:-1] == [*UNUSUAL_NAMES, *subgraphs]
    model = import_module(tmp_path).Model()
    assert ([x.name for x in model.inputs], model.signatures) == (UNUSUAL_NAMES, ("main", *subgraphs))


def test_header_describes_the_tensors(tmp_path):
    a = Input(random((2, 3), "int8"), scale=0.1, zero_point=-5, name="a", signature=[-1, 3])
    b = Input(random((4, 2), "int8"), scale=[0.5, 1e-8], axis=1, name="b")
    export_model(write_model([a, b], [operator("DEQUANTIZE", [a], Output("float32", name="y"))]), tmp_path, "net")
    header = (tmp_path / "net.h").read_text()
    assert '/* inputs[0]: "a", int8[?, 3], by default [2, 3] */' in header
    assert '/* inputs[1]: "b", int8[4, 2], quantised along axis 1 */' in header
    (source := tmp_path / "check.c").write_text("""
        #include <assert.h>
        #include "net.h"
        int main(void) {
            const net_tensor_info *a = net_get_signature_info(0)->inputs, *y = net_get_signature_info(0)->outputs;
            const float scales[] = NET_INPUT_1_SCALES;
            assert(NET_INPUT_0_SCALE == 0.1f && 1-NET_INPUT_0_ZERO_POINT == 6 && scales[1] == 1e-8f);
            assert(NET_INPUT_COUNT == 2 && NET_INPUT_0_BYTES == 6 && NET_OUTPUT_0_BYTES == 24);
            assert(a->type == NET_TYPE_INT8 && a->rank == 2 && a->shape[0] == -1 && a->shape[1] == 3);
            assert(a->scale == 0.1f && a->zero_point == -5 && a[1].scale == 0);
            assert(y->type == NET_TYPE_FLOAT32 && y->byte_count == 24 && y->scale == 0);
            return 0;
        }""")
    run_program("cc", *STRICT_FLAGS, source, "-o", tmp_path / "check")
    run_program(tmp_path / "check")
    first, second = import_module(tmp_path, "net").Model().inputs
    assert first[:5] == ("a", "int8", (None, 3), (float(np.float32(0.1)),), (-5,))
    assert (len(second.scales), second.quantized_axis) == (2, 1)


def test_libraries_link_together(tmp_path):
    names = {"first": "NEG", "first_run_2": "ABS", "second": "SQUARE"}
    for name, kind in names.items():
        export_model(write_operator_model(kind, [Input([1.0])], Output("float32"))[0], tmp_path, name, shared=False)
        assert all(re.match(f"{name}[_.]", x) for x in list_symbols(tmp_path / f"lib{name}.a", "-g", "--defined-only"))
    calls = [f'{name}_run({name}_create(), inputs, outputs); printf("%g ", y);' for name in names]
    (source := tmp_path / "main.c").write_text(
        "".join(f'#include "{name}.h"\n' for name in ["stdio", *names])
        + "int main(void) { float x = -3, y; const void *inputs[] = {&x}; void *outputs[] = {&y};"
        + f"{''.join(calls)} }}"
    )
    run_program("cc", source, "-L", tmp_path, *(f"-l{name}" for name in names), "-pthread", "-o", tmp_path / "main")
    assert run_program(tmp_path / "main") == b"3 3 9 "


@pytest.mark.parametrize("target", TRIPLES)
def test_shared_library_has_no_writable_code(tmp_path, target):
    require_programs(f"{target.replace('android', 'gnu')}-gcc")
    export_model(write_convolution_model(), tmp_path, target=target, threads=2)
    description = run_program("readelf", "--wide", "--segments", "--dynamic", tmp_path / "libmodel.so").decode()
    segments = re.findall(r"^ +(LOAD|GNU_STACK) .* ([RWE ]{3}) (0x\w+|0)$", description, re.MULTILINE)
    assert {flags for _, flags, _ in segments} <= {"R  ", "R E", "RW "}
    assert [flags for kind, flags, _ in segments if kind == "GNU_STACK"] == ["RW "]
    assert "TEXTREL" not in description
    if target.startswith("aarch64"):
        assert min(int(alignment, 16) for kind, _, alignment in segments if kind == "LOAD") >= 16384
    assert ("libc.so" if target == ANDROID else "libc.so.6") in re.findall(r"NEEDED.*\[(.*)\]", description)
    declared = re.findall(r"^\w[\w *]*?\b(model_\w+)\(.*\);$", (tmp_path / "model.h").read_text(), re.MULTILINE)
    assert list_symbols(tmp_path / "libmodel.so", "--dynamic", "--defined-only") == set(declared)


def test_android_library_imports_only_from_bionic(tmp_path):
    require_programs(f"{AARCH64}-ld")
    unseeded, _ = write_operator_model("RANDOM_UNIFORM", [[4]], Output("float32"))
    imports = set()
    for model in (write_convolution_model(), write_accumulator_model(), unseeded):
        export_model(model, tmp_path, target=ANDROID, cpu=["cortex-a53", "cortex-a76", "cortex-x4"], threads=2)
        imports |= list_symbols(tmp_path / "libmodel.so", "--dynamic", "--undefined-only")
    assert imports == set(BIONIC_FUNCTIONS.split())


def test_android_code_does_not_use_the_platform_register():
    """Android keeps its shadow call stack in x18. This function needs every register that it may use."""
    loads = [f"%v{n} = load volatile i64, ptr %p" for n in range(31)]
    stores = [f"store volatile i64 %v{n}, ptr %p" for n in range(31)]
    source = "\n".join(["define void @f(ptr %p) {", *loads, *stores, "ret void }"])
    assert ["x18" in emit_assembly(source, select_targets(x, [])[0]) for x in (AARCH64, ANDROID)] == [True, False]


@pytest.mark.parametrize(("target", "qemu_cpu"), [(AARCH64, "cortex-a53"), (AARCH64, "max"), (ANDROID, "cortex-a76")])
def test_aarch64_library_selects_kernels_for_the_processor(tmp_path, target, qemu_cpu):
    """The Android library imports nothing that glibc lacks, so it runs here too."""
    data = write_convolution_model(is_dynamic=True)
    cpus = ["cortex-a53", "neoverse-n2", "cortex-a76"]
    export_model(data, tmp_path, target=target, cpu=cpus, threads=2, shared=False)
    requests = [[random((1, height, width, 16), "int8")] for height, width in [(48, 48), (7, 19)]]
    results = run_client(build_client(tmp_path, is_aarch64=True), requests, ["int8"], qemu_cpu)
    for inputs, outputs in zip(requests, results, strict=True):
        assert_equal_arrays(outputs, nnjit.load(data).compile().run(*inputs))


def test_aarch64_state_sizes_from_data_and_messages(tmp_path):
    export_model(write_where_model(is_dynamic=True), tmp_path, target=AARCH64)
    x = random((77,))
    (results,) = run_client(build_client(tmp_path, is_aarch64=True), [[x]], ["int64", "float32"], "cortex-a53")
    assert_equal_arrays(results, [np.argwhere(x > 0), -x])
    export_model(write_accumulator_model(), tmp_path, target=AARCH64)
    client, requests = (
        build_client(tmp_path, is_aarch64=True),
        [[np.int32([1, 2, 3, 4]), np.int32([n])] for n in (1, 3, 9)],
    )
    assert run_client(client, requests[:2], ["int32"], "cortex-a53") == [[102], [106]]
    with pytest.raises(AssertionError, match=r"error 4: GATHER \(operator \d\).*\b9\b"):
        run_client(client, requests, ["int32"], "cortex-a53")


def test_create_fails_on_a_processor_without_the_features(tmp_path):
    export_model(write_convolution_model(12), tmp_path, target=AARCH64, cpu="cortex-a76", shared=False)
    with pytest.raises(AssertionError, match="model_create failed, and model_is_supported returns 0"):
        run_client(build_client(tmp_path, is_aarch64=True), [], [], "cortex-a72")


def test_default_processors():
    assert select_targets("x86_64-unknown-linux-gnu", []) == [Target("x86_64", "avx2")]
    assert select_targets(ANDROID, []) == [Target("aarch64", "neon", system="linux-android")]
    targets = select_targets("x86_64-linux-gnu", ["haswell", "cascadelake", "znver4", "znver3"])
    assert [(x.isa, x.optional_features) for x in targets] == [
        ("avx512", ("avx512vbmi",)),
        ("avx512", ()),
        ("avx2", ()),
    ]


def test_aarch64_processors_agree_with_the_llvm_assembler():
    if not (assembler := shutil.which("llvm-mc-22")):
        pytest.skip("needs llvm-mc-22")
    instructions = {
        "dotprod": "sdot v0.4s, v1.16b, v2.16b",
        "fullfp16": "fadd v0.8h, v0.8h, v0.8h",
        "rdm": "sqrdmlah v0.4s, v0.4s, v0.4s",
        "i8mm": "smmla v0.4s, v1.16b, v2.16b",
        "neon": "add v0.4s, v0.4s, v0.4s",
    }
    for cpu, target in list_cpus("aarch64").items():
        command = [assembler, "-triple=aarch64", f"-mcpu={cpu}"]
        process = subprocess.run(command, input="\n".join(instructions.values()), text=True, capture_output=True)
        features = {x for x, text in instructions.items() if f"\t{text.split()[0]}\t" in process.stdout}
        best_isa = "i8mm" if len(features) == 5 else "dotprod" if {"dotprod", "fullfp16"} <= features else "neon"
        assert (target.isa, "not a recognized" in process.stderr) == (best_isa, False), cpu


def test_files_are_reproducible(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(write_convolution_model(is_dynamic=True))
    model = nnjit.load(path)
    model.compile().run(random((1, 48, 48, 16), "int8"))  # its packed weights must not affect the export
    paths = model.export(tmp_path / "first", threads=2).paths
    command = [sys.executable, "-m", "nnjit", "export", path, "--output", tmp_path / "second", "--threads", 2]
    run_program(*command, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert [x.name for x in paths if x.read_bytes() != (tmp_path / "second" / x.name).read_bytes()] == []


@pytest.mark.parametrize("python", [sys.executable, "python3.11"])
def test_python_module_needs_only_numpy(tmp_path, python):
    require_programs("cc")
    if not shutil.which(python) or subprocess.run([python, "-c", "import numpy"], capture_output=True).returncode:
        pytest.skip(f"needs {python} with NumPy")
    export_model(write_where_model(is_dynamic=True), tmp_path)
    ast.parse((tmp_path / "model.py").read_text(), feature_version=(3, 11))
    script = """
import sys
sys.modules["nnjit"] = sys.modules["llvmlite"] = None
import model, numpy
print(*(x.tolist() for x in model.Model().run(x=numpy.float32([-1, 2, 3]))))
kept_until_exit = model.Model()
"""
    process = subprocess.run([python, "-W", "error", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[[1], [2]] [1.0, -2.0, -3.0]\n", "")


def test_command(tmp_path, capsys):
    (path := tmp_path / "model.tflite").write_bytes(write_convolution_model(12))
    flags = ["--shape", "-1,?,9,16", "--example-shape", "0=2,8,9,16", "--name", "net", "--cpu", "native"]
    assert run_command(["export", str(path), "--output", str(tmp_path), *flags]) == 0
    out, err = capsys.readouterr()
    assert out.split() == [str(tmp_path / name) for name in ("net.h", "libnet.a", "libnet.so", "net.py")]
    assert "note: input 0 is int8[?, ?, 9, 16], and its shape is [2, 8, 9, 16] by default" in err
    assert run_command(["export", str(path), "--output", str(tmp_path), "--shape", "1,-2"]) == 1
    assert capsys.readouterr().err == "nnjit: --shape takes sizes such as 1,224,224,3, not '1,-2'\n"


def test_shapes_of_several_signatures(tmp_path):
    first, second = (Input(random((2,)), name="x") for _ in range(2))
    data = write_model([first], [first], signatures={"a": None, "b": Subgraph([second], [second])})
    for index, (shapes, expected) in enumerate([({"x": [3]}, [3, 3]), ({0: [3]}, [3, 2]), ({"b/x": [3]}, [2, 3])]):
        export_model(data, tmp_path / str(index), shapes=shapes)
        assert [
            inputs[0].shape[0] for inputs, _ in import_module(tmp_path / str(index)).SIGNATURES.values()
        ] == expected


def test_readme_commands(tmp_path):
    require_programs("cc")
    (commands,) = [
        x for x in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL) if "digits.c" in x
    ]
    assert len(commands.splitlines()) == 3
    for name in ("src", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = commands.replace(".venv/bin/nnjit", f"{sys.executable} -m nnjit")
    assert b"the digit is 4" in run_program("sh", "-e", "-c", script, cwd=tmp_path)


@pytest.mark.parametrize("is_aarch64", [False, True])
def test_cmake_example(tmp_path, is_aarch64):
    require_programs("make", f"{AARCH64}-gcc" if is_aarch64 else "cc")
    (launcher := tmp_path / "nnjit").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m nnjit "$@"\n')
    launcher.chmod(0o755)
    cross = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "C_COMPILER": f"{AARCH64}-gcc"}
    flags = [f"-DCMAKE_{key}={value}" for key, value in (cross | {"EXE_LINKER_FLAGS": "-static"}).items()] * is_aarch64
    run_program("cmake", "-S", ROOT / "examples/export", "-B", tmp_path / "build", f"-DNNJIT={launcher}", *flags)
    run_program("cmake", "--build", tmp_path / "build")
    assert b"the digit is 4" in run_program(*["qemu-aarch64"] * is_aarch64, tmp_path / "build/digits")
