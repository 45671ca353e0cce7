"""Renders the C header and the Python module of a library. Text from the model appears only in string literals."""

import keyword
import re
import sys
from collections.abc import Sequence

import jinja2
import numpy as np

from nnjit.export.codegen.module import ResultCode
from nnjit.export.elf import encode_text
from nnjit.export.layout import MARKER, Layout
from nnjit.export.library import Library, Tensor
from nnjit.export.targets import format_triple
from nnjit.support.errors import InputError

_TYPE_NAMES = """bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64
    complex128""".split()  # noqa: SIM905

# A library with one of these names would hide a header, a library, a function or a module that its users need.
_RESERVED_NAMES = frozenset(
    """alloca assert c complex ctype dl endian errno fcntl features float gcc inttypes limits m memory nnjit numpy
    pthread rt sched stdarg stdbool stddef stdint stdio stdlib strings thrd timer tss unistd wchar""".split()  # noqa: SIM905
)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,127}", name):
        raise InputError(
            f"name must be up to 128 ASCII letters, digits and underscores, and start with a letter, not {name!r}"
        )
    if name in _RESERVED_NAMES or name in sys.stdlib_module_names or keyword.iskeyword(name):
        raise InputError(
            f"name {name!r} is reserved by the C library or by Python; choose another, such as '{name}_model'"
        )


def render_source(template_name: str, layout: Layout) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nnjit.export", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "c_string": format_c_string,
        "c_float": _format_c_float,
        "c_sizes": _format_c_sizes,
        "literal": ascii,
        "tensor_type": format_tensor_type,
        "python_fields": _list_python_fields,
    }
    library = layout.library
    text = environment.get_template(template_name).render(
        marker=MARKER,
        library=library,
        name=library.name,
        NAME=library.name.upper(),
        processor=describe_processor(library),
        signatures=list(zip(_create_signature_macros(library), library.signatures, strict=True)),
        loop_timeout=layout.loop_timeout,
        result_codes=ResultCode,
        type_names=_TYPE_NAMES,
    )
    return text.encode("ascii")


def describe_processor(library: Library) -> str:
    """Return the target triple, and the features that the library cannot run without."""
    features = [set(target.features) for target in library.targets]
    minimal = [" ".join(sorted(x)) for x in features if not any(other < x for other in features)]
    return format_triple(library.targets[0]) + (f" with {' or with '.join(minimal)}" if all(minimal) else "")


def format_c_string(text: str) -> str:
    """The literal is also safe in a comment: it has no trigraph, comment delimiter or line break."""
    escaped = re.sub(
        rb'[^ -~]|["\\]|(?<=\?)\?|\?(?=\?)|(?<=/)\*|\*(?=/)', lambda match: b"\\%03o" % match[0][0], encode_text(text)
    )
    return f'"{escaped.decode()}"'


def format_tensor_type(tensor: Tensor) -> str:
    sizes = "..." if tensor.shape is None else ", ".join("?" if size is None else str(size) for size in tensor.shape)
    return f"{tensor.info.dtype}[{sizes}]"


def _format_c_float(value: float) -> str:
    """An infinite or NaN scale, which no operator accepts, is given as 0."""
    return f"{np.format_float_scientific(np.float32(value if np.isfinite(value) else 0), trim='0')}f"


def _format_c_sizes(shape: Sequence[int | None] | None) -> str:
    return f"{{{', '.join(str(-1 if size is None else size) for size in shape or [0])}}}"


def _list_python_fields(tensor: Tensor) -> tuple[object, ...]:
    """NumPy has no bfloat16, so the module passes its bits as uint16."""
    info, quantization = tensor.info, tensor.info.quantization
    dtype = "uint16" if info.dtype.name == "bfloat16" else info.dtype.name
    scales = [float(x) if np.isfinite(x) else 0.0 for x in quantization.scales] if quantization else ()
    zero_points, axis = (map(int, quantization.zero_points), int(quantization.axis)) if quantization else ((), 0)
    shape = tensor.shape and tuple([None if size is None else int(size) for size in tensor.shape])
    return info.name, dtype, shape, tuple(scales), tuple(zero_points), axis, tensor.is_data_dependent, info.alias


def _create_signature_macros(library: Library) -> list[str]:
    """Return each signature's part in the names of macros: its key in capitals, or its index if that is ambiguous."""
    names = [re.sub("[^A-Za-z0-9]+", "_", signature.key).strip("_").upper() for signature in library.signatures]
    return [
        name if re.match("(?!COUNT$)[A-Z]", name) and names.count(name) == 1 else str(index)
        for index, name in enumerate(names)
    ]
