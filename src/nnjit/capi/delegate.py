"""The two entry points of a LiteRT external delegate, implemented with `nnjit.litert.delegate`."""

import sys
from collections.abc import Callable
from typing import Any

from nnjit.capi.boundary import create_c_string, ffi, read_array
from nnjit.litert import Delegate, delegate
from nnjit.support.errors import Error, InputError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _parse_boolean(text: str) -> bool:
    return _BOOLEANS[text.lower()]


def _parse_threads(text: str) -> int | None:
    return None if text.lower() in ("auto", "none") else int(text)


# By option name: the parser that produces the argument of `delegate`, and a description of the valid values.
_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "threads": (_parse_threads, "a number or auto"),
    "backend": (str, "native or reference"),
    "cache": (lambda text: _BOOLEANS.get(text.lower(), text), "true, false or a directory"),
    "profile": (_parse_boolean, "true or false"),
    "fallback": (_parse_boolean, "true or false"),
    "dump": (str, "a directory"),
}

# By address: each delegate that LiteRT holds, and whether to print its report when it is destroyed.
_live_delegates: dict[int, tuple[Delegate, bool]] = {}


def install(library_ffi: Any) -> None:
    library_ffi.def_extern("py_tflite_plugin_create_delegate")(_create_delegate)
    library_ffi.def_extern("py_tflite_plugin_destroy_delegate")(_destroy_delegate)


def _create_delegate(keys: Any, values: Any, count: int, report_error: Any) -> Any:
    try:
        option_strings = zip(_read_strings(keys, count, "keys"), _read_strings(values, count, "values"), strict=True)
        options: dict[str, Any] = {key: _parse_option(key, text) for key, text in option_strings}
        nnjit_delegate = delegate(**options)
    except (Error, OSError) as error:
        if report_error:
            report_error(create_c_string(f"nnjit: {error}"))
        return ffi.NULL
    address = nnjit_delegate._get_native_delegate_pointer()
    _live_delegates[address] = nnjit_delegate, options.get("profile", False)
    return ffi.cast("void *", address)


def _destroy_delegate(pointer: Any) -> None:
    nnjit_delegate, prints_report = _live_delegates.pop(int(ffi.cast("uintptr_t", pointer)), (None, False))
    if nnjit_delegate and prints_report:
        print(nnjit_delegate.report, file=sys.stderr)


def _read_strings(pointers: Any, count: int, name: str) -> list[str]:
    return [ffi.string(pointer).decode(errors="surrogateescape") for pointer in read_array(pointers, count, name)]


def _parse_option(key: str, text: str) -> object:
    if key not in _OPTIONS:
        raise InputError(f"unknown delegate option {key!r}; the options are {', '.join(_OPTIONS)}")
    parse, expected = _OPTIONS[key]
    try:
        return parse(text)
    except KeyError, ValueError:
        raise InputError(f"option {key} must be {expected}, not {text!r}") from None
