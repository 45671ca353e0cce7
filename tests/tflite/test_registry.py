"""The operator registry is complete, and its page in the manual is current."""

import runpy
from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated as fb

import nnjit
from nnjit.tflite.codes import OPERATORS
from nnjit.tflite.registry import OPERATOR_REGISTRY
from support import Input, Output, create_litert_interpreter, write_operator_model
from support.writer import make_table, pack_model

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/list_operators.py"))


def has_litert_kernel(name, version=1):
    model, _ = write_operator_model("ABS", [Input([1.0])], Output("float32"))
    parsed = fb.ModelT.InitFromPackedBuf(model, 0)
    code = getattr(fb.BuiltinOperator, name)
    # LiteRT resolves every operator code, so an unused code probes for support without a valid operator.
    parsed.operatorCodes.append(
        make_table(fb.OperatorCodeT, builtin_code=code, deprecated_builtin_code=min(code, 127), version=version)
    )
    try:
        create_litert_interpreter(pack_model(parsed), "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    except ValueError as error:
        assert "Didn't find op for builtin opcode" in str(error)
        return False
    return True


def test_max_versions_equal_those_of_litert():
    expected = {
        name: max(versions)
        for name in OPERATOR_REGISTRY.keys() & OPERATORS
        if (versions := [version for version in range(1, 25) if has_litert_kernel(name, version)])
    }
    assert expected["ADD"] == 6
    assert {name: OPERATOR_REGISTRY[name].max_version for name in expected} == expected


def test_newer_version_is_rejected_and_named():
    def make_model(version):
        return write_operator_model("ADD", [Input([1.0]), [2.0]], Output("float32"), version=version)[0]

    nnjit.load(make_model(6))
    with pytest.raises(nnjit.UnsupportedError, match="ADD version 7, which is newer than version 6"):
        nnjit.load(make_model(7))


def test_every_litert_builtin_operator_is_registered():
    in_scope = set(OPERATORS) - SCRIPT["PLACEHOLDER_CODES"]
    assert has_litert_kernel("ADD")
    assert [name for name in sorted(in_scope - OPERATOR_REGISTRY.keys()) if has_litert_kernel(name)] == []


def test_every_stablehlo_operator_but_custom_call_is_lowered():
    lowered = {name for name, spec in OPERATOR_REGISTRY.items() if spec.lower}
    assert {name for name in OPERATORS if name.startswith("STABLEHLO_")} - lowered == {"STABLEHLO_CUSTOM_CALL"}


def test_page_is_current():
    assert SCRIPT["PAGE_PATH"].read_text() == SCRIPT["render_page"](), "run scripts/list_operators.py"
