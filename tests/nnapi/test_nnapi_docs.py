import runpy
from pathlib import Path

from nnjit.nnapi.documentation import format_operations_table

ROOT = Path(__file__).resolve().parents[2]


def test_table_of_operations_is_current():
    page = (ROOT / "docs/nnapi.md").read_text(encoding="utf-8")
    assert page.endswith(format_operations_table()), "run: python -m nnjit.nnapi.documentation docs/nnapi.md"


def test_example(capsys):
    runpy.run_path(str(ROOT / "examples/nnapi_blur.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == ["(1, 4, 4, 1) 40 60 90", "(1, 30, 50, 1) 40 60 90"]
