"""Objects become one image, which runs at any address."""

import ctypes
import gc
import re
import struct
from pathlib import Path

import pytest

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.emission import emit_object
from nnjit.compiler.llvm.linker import Linker
from nnjit.dispatch.host import get_baseline_target
from nnjit.jit.loader import LoadedCode
from support.processes import run_python

TABLE_LOOKUP = """
@table = private constant [3 x i64] [i64 {0}, i64 {1}, i64 {2}], align 8
define hidden i64 @read_entry(i64 %index) noinline {{
  %address = getelementptr i64, ptr @table, i64 %index
  %entry = load i64, ptr %address
  ret i64 %entry
}}
define hidden i64 @function(i64 %index) {{
  %entry = call i64 @read_entry(i64 %index)
  %result = add i64 %entry, 1
  ret i64 %result
}}
"""
IMPORT = """
@labs = external global i8
@slot = private global ptr @labs
define hidden i64 @function(i64 %x) {
  %callee = load volatile ptr, ptr @slot
  %result = call i64 %callee(i64 %x)
  ret i64 %result
}
"""


def link(*sources, target=None):
    """The export `n` is the `function` of source n."""
    linker = Linker()
    objects = [linker.add_object(emit_object(source, target or get_baseline_target())) for source in sources]
    return linker.finish({str(index): symbols["function"] for index, symbols in enumerate(objects)})


def call(code, name, argument):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.get_export_address(name))(argument)


def get_permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop, permissions = re.split("[- ]", line, maxsplit=2)
        if int(start, 16) <= address < int(stop, 16):
            return permissions[:3]
    return None


def test_objects_with_the_same_names_keep_their_own_data_at_any_address():
    image = link(TABLE_LOOKUP.format(10, 20, 30), TABLE_LOOKUP.format(-1, -2, -3))
    for code in [LoadedCode(image), LoadedCode(image)]:
        assert [call(code, name, index) for name in "01" for index in (0, 2)] == [11, 31, 0, -2]


def test_the_loader_fills_the_slot_of_an_import():
    image = link(TABLE_LOOKUP.format(0, 0, 0), IMPORT)
    assert [name for name, _ in image.imports] == ["labs"]
    assert call(LoadedCode(image), "1", -7) == 7


def test_a_direct_call_of_a_library_is_rejected():
    source = "define hidden double @function(double %x) {\n%y = frem double %x, 3.0\nret double %y\n}"
    with pytest.raises(AssertionError, match="external symbol fmod"):
        link(source)


def test_aarch64_data_is_found_across_pages():
    padding = "@padding = hidden constant [20000 x i8] zeroinitializer\ndefine hidden void @function() {\nret void\n}"
    source = padding.split("\n", 1)[0] + TABLE_LOOKUP.format(7, 8, 9)
    image = link(padding, source, target=Target("aarch64"))
    words = struct.unpack_from(f"<{len(image.content) // 4}I", image.content)
    (index,) = (n for n, word in enumerate(words) if word & 0x9F00_0000 == 0x9000_0000)  # ADRP, which an ADD follows
    page = (4 * index >> 12) + (words[index] >> 29 & 3 | (words[index] >> 5 & 0x7FFFF) << 2)
    assert struct.unpack_from("<3q", image.content, page << 12 | words[index + 1] >> 10 & 0xFFF) == (7, 8, 9)


def test_code_is_not_writable_and_is_unmapped_with_its_owner():
    code = LoadedCode(link(IMPORT))
    address = code.address
    assert get_permissions(address) == "r-x"
    del code
    gc.collect()
    assert get_permissions(address) != "r-x"


def test_a_process_that_may_not_map_executable_memory_gets_an_error():
    output = run_python(
        """
        import ctypes
        import nnjit
        from support.small_models import make_image, write_quantized_network

        PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1  # as systemd's MemoryDenyWriteExecute sets it
        model = nnjit.load(write_quantized_network())
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, [PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0])):
            raise SystemExit(print("unsupported"))
        try:
            model.compile().run(make_image())
        except nnjit.Error as error:
            print(error, model.compile(backend="reference").run(make_image())[0].shape)
        """
    )
    if output == "unsupported\n":
        pytest.skip("needs PR_SET_MDWE, from Linux 6.3")
    assert "may not map executable memory" in output and "(1, 24, 24, 16)" in output
