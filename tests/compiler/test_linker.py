import struct

import pytest

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.emission import emit_object
from nnjit.compiler.llvm.linker import Linker

CONTENT = b"the constant"


@pytest.mark.parametrize("position", [0xFF4, 0xFF8, 0xFFC, 0x1000])
def test_no_adrp_is_in_the_last_two_words_of_a_page(position):
    """Cortex-A53 erratum 843419 would corrupt the address."""
    source = f"""
        @data = private constant [12 x i8] c"{CONTENT.decode()}"
        define ptr @f() prefix [{position} x i8] zeroinitializer {{ ret ptr @data }}"""
    linker = Linker()
    image = linker.finish(linker.add_object(emit_object(source, Target("aarch64"))))
    assert image.exports["f"] == position
    word, add = struct.unpack_from("<II", image.content, position)
    is_adrp, immediate = word >> 31, (word >> 5 & 0x7FFFF) << 2 | word >> 29 & 3
    immediate -= (immediate >> 20) << 21
    page = (position & ~0xFFF) + (immediate << 12) if is_adrp else position + immediate
    assert is_adrp == (position not in (0xFF8, 0xFFC))
    assert page + (add >> 10 & 0xFFF) == image.content.index(CONTENT)
