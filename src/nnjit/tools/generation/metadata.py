"""Reads a bundle's metadata: LiteRT-LM's LlmMetadata message, or LlmParameters in older MediaPipe files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from nnjit import InvalidModelError
from nnjit.tools.io.extras import import_extra

type TokenSpelling = str | tuple[int, ...]
"""A token's text, or its IDs."""

_GREEDY_SAMPLER, _TOP_P_SAMPLER = 3, 2  # the enum SamplerParameters.Type
_BYTES_TO_UNICODE = 1  # the enum InputOutputNormalization

# The fields that nnjit reads, as "[repeated] type name" by field number.
_MESSAGES = {
    "TokenIds": {1: "repeated int32 ids"},
    "Token": {1: "TokenIds token_ids", 2: "string text"},
    "Affixes": {1: "string prefix", 2: "string suffix"},
    "Roles": {1: "Affixes user", 2: "Affixes assistant", 3: "Affixes system"},
    "Sampler": {1: "int32 type", 2: "int32 k", 3: "float p", 4: "float temperature"},
    "LlmMetadata": {
        1: "Token start_token",
        2: "repeated Token stop_tokens",
        3: "Roles roles",
        4: "Sampler sampler",
        5: "int32 max_token_count",
        7: "string chat_template",
        9: "TokenIds suppressed_tokens",
    },
    "TaskAffixes": {1: "string session_prefix", 2: "string prefix", 3: "string suffix"},
    "TaskRoles": {1: "TaskAffixes user", 2: "TaskAffixes assistant", 3: "TaskAffixes system"},
    "LlmParameters": {
        4: "int32 start_token_id",
        5: "repeated string stop_tokens",
        6: "string start_token",
        7: "repeated int32 normalizations",
        8: "TaskAffixes prompt",
        17: "TaskRoles roles",
        18: "repeated int32 stop_token_ids",
        20: "repeated int32 suppressed_tokens",
    },
}


class Affixes(NamedTuple):
    """The text around one message of a chat."""

    prefix: str = ""
    suffix: str = ""


@dataclass(frozen=True)
class LlmMetadata:
    start_token: TokenSpelling | None = None  # None takes the tokenizer's
    stop_tokens: Sequence[TokenSpelling] = ()
    suppressed_tokens: Sequence[int] = ()
    chat_template: str | None = None
    affixes: Mapping[str, Affixes] = field(default_factory=dict)  # by role, for a model without a template
    session_prefix: str = ""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    max_token_count: int | None = None
    maps_bytes_to_unicode: bool = False  # the SentencePiece model works on GPT-2's characters for UTF-8 bytes


def parse_metadata(content: bytes) -> LlmMetadata:
    """The two messages differ in the wire types of fields 1 and 2, and a field of another wire type is skipped."""
    try:
        message = _parse_message("LlmMetadata", content)
        if any(map(_convert_token, [message.start_token, *message.stop_tokens])) or message.chat_template.count("{"):
            return _convert_llm_metadata(message)
    except InvalidModelError:
        pass
    return _convert_llm_parameters(_parse_message("LlmParameters", content))


def _convert_llm_metadata(message: Any) -> LlmMetadata:
    sampler = message.sampler
    is_random = sampler.type not in (0, _GREEDY_SAMPLER)
    return LlmMetadata(
        start_token=_convert_token(message.start_token),
        stop_tokens=list(filter(None, map(_convert_token, message.stop_tokens))),
        suppressed_tokens=list(message.suppressed_tokens.ids),
        chat_template=message.chat_template or None,
        affixes=_convert_roles(message.roles),
        temperature=sampler.temperature if is_random and 0 <= sampler.temperature < 1e30 else None,
        top_k=sampler.k if is_random and sampler.k > 0 else None,
        top_p=sampler.p if sampler.type == _TOP_P_SAMPLER and 0 < sampler.p <= 1 else None,
        max_token_count=message.max_token_count if message.max_token_count > 0 else None,
    )


def _convert_llm_parameters(message: Any) -> LlmMetadata:
    affixes = _convert_roles(message.roles)
    if not affixes and message.HasField("prompt"):
        affixes = {"user": Affixes(message.prompt.prefix, message.prompt.suffix)}
    return LlmMetadata(
        start_token=(message.start_token_id,) if message.HasField("start_token_id") else message.start_token,
        stop_tokens=[*filter(None, message.stop_tokens), *((token,) for token in message.stop_token_ids)],
        suppressed_tokens=list(message.suppressed_tokens),
        affixes=affixes,
        session_prefix=message.prompt.session_prefix,
        maps_bytes_to_unicode=_BYTES_TO_UNICODE in message.normalizations,
    )


def _convert_token(message: Any) -> TokenSpelling:
    return tuple(message.token_ids.ids) or str(message.text)


def _convert_roles(message: Any) -> dict[str, Affixes]:
    return {role.name: Affixes(affixes.prefix, affixes.suffix) for role, affixes in message.ListFields()}


def _parse_message(name: str, content: bytes) -> Any:
    try:
        return _create_message_classes()[f"nnjit.{name}"].FromString(content)
    except (_import_protobuf("message").DecodeError, UnicodeDecodeError) as error:
        raise InvalidModelError(f"the bundle's metadata is damaged: {error}") from None


@cache
def _create_message_classes() -> Any:
    descriptors = _import_protobuf("descriptor_pb2")
    constants = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="nnjit.proto", package="nnjit", syntax="proto3")
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in declarations.items():
            *is_repeated, type_name, name = declaration.split()
            entry = message.field.add(name=name, number=number)
            entry.label = constants.LABEL_REPEATED if is_repeated else constants.LABEL_OPTIONAL
            if type_name in _MESSAGES:
                entry.type, entry.type_name = constants.TYPE_MESSAGE, f".nnjit.{type_name}"
            else:
                entry.type = constants.Type.Value(f"TYPE_{type_name.upper()}")
            if not is_repeated:  # in a oneof, a field that is set to 0 is still present
                entry.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"has_{name}")
    return _import_protobuf("message_factory").GetMessages([file])


def _import_protobuf(module_name: str) -> Any:
    return import_extra(f"google.protobuf.{module_name}", "generate", "reading a bundle's metadata")
