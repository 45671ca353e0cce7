"""Errors that are also instances of the built-in exception that LiteRT raises, so existing handlers catch them."""

from functools import cache

from nnjit.support.errors import Error, InputError


def add_exception_base(error: Error, base: type[Exception]) -> Error:
    """Return a copy of `error` whose class also derives from `base`."""
    if isinstance(error, base):
        return error
    error_class: type = type(error)
    base_class: type = base
    combined = _combine_classes(error_class, base_class)(str(error))
    combined.code = error.code  # not a constructor argument: OSError reads two arguments as errno and strerror
    return combined


def make_value_error(message: str) -> Error:
    return add_exception_base(InputError(message), ValueError)


def make_runtime_error(message: str) -> Error:
    return add_exception_base(InputError(message), RuntimeError)


def make_type_error(message: str) -> Error:
    """Return an error that is both a TypeError, as in LiteRT, and a ValueError, like other invalid arguments."""
    return add_exception_base(make_value_error(message), TypeError)


@cache
def _combine_classes(error_class: type[Error], base: type[Exception]) -> type[Error]:
    def reduce(error: Error) -> tuple[object, ...]:
        original = error_class(str(error))
        original.code = error.code
        return add_exception_base, (original, base)

    namespace = {"__module__": error_class.__module__, "__reduce__": reduce}
    return type(error_class.__name__, (error_class, base), namespace)
