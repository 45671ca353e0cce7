"""The members of a bundle, whatever its format."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nnjit.support.errors import InputError, InvalidModelError
from nnjit.support.snapshot import FileContents, Snapshot


class MemberKind(enum.Enum):
    MODEL = enum.auto()
    SENTENCEPIECE_TOKENIZER = enum.auto()
    HUGGING_FACE_TOKENIZER = enum.auto()  # a tokenizer.json
    LLM_METADATA = enum.auto()  # a protocol buffer


class Member(NamedTuple):
    name: str
    kind: MemberKind
    read: Callable[[], Snapshot]  # returns a slice of the file, unless the member is compressed


class Bundle:
    def __init__(self, members: Iterable[Member]) -> None:
        """Models with the same name become `NAME`, `NAME#2` and so on."""
        self.members = list(members)
        self.models: dict[str, Member] = {}
        counts = Counter[str]()
        for member in self.members:
            if member.kind is MemberKind.MODEL:
                name = member.name
                while name in self.models:
                    counts[member.name] += 1
                    name = f"{member.name}#{counts[member.name] + 1}"
                self.models[name] = member

    def read_model(self, name: str | None) -> Snapshot:
        """Return the model with this name or, for None, the only one."""
        names = list(self.models)
        if not names:
            raise InvalidModelError("the bundle contains no .tflite model")
        if name is None and len(names) > 1:
            raise InputError(f"the bundle contains {len(names)} models; choose one with member= or --member: {names}")
        if name is not None and name not in names:
            raise InputError(f"the bundle has no member {name!r}; its models are {names}")
        return self.models[names[0] if name is None else name].read()


def is_model(data: FileContents) -> bool:
    return data[4:8] == b"TFL3"


def create_damage_error(cause: object) -> InvalidModelError:
    return InvalidModelError(f"the bundle is truncated or damaged: {cause}")
