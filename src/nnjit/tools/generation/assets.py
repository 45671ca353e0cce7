"""Finds what a language model needs, in its bundle or in separate files."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from nnjit import InputError, InvalidModelError, Model
from nnjit.api.loading import load_snapshot
from nnjit.bundles import Bundle, MemberKind, open_bundle, select_model
from nnjit.tools.generation.metadata import LlmMetadata, parse_metadata
from nnjit.tools.generation.options import GenerationOptions
from nnjit.tools.generation.tokenization import HuggingFaceTokenizer, SentencePieceTokenizer, Tokenizer
from nnjit.tools.inference.model_context import ModelSource, add_model_path_to_errors, open_model_source
from nnjit.tools.io.files import decode_text, read_file
from nnjit.tools.io.text_tensors import parse_json
from nnjit.tools.options import FilePath

_DECODER_MEMBER = "tf_lite_prefill_decode"
_EMBEDDER_MEMBERS = {"embeddings": "tf_lite_embedder", "per_layer_embeddings": "tf_lite_per_layer_embedder"}


class Assets(NamedTuple):
    decoder: Model
    embedders: dict[str, Model]  # by the name of the decoder's input that each computes
    tokenizer: Tokenizer
    metadata: LlmMetadata


def load_assets(model: ModelSource, options: GenerationOptions) -> Assets:
    with add_model_path_to_errors(model):
        snapshot = open_model_source(model)
        bundle = open_bundle(snapshot) or Bundle([])
        content = _read_member(bundle, MemberKind.LLM_METADATA)
        metadata = LlmMetadata() if content is None else parse_metadata(content)
        tokenizer = None if options.tokenizer else _read_bundled_tokenizer(bundle, metadata)
        names = {name.rpartition("/")[2].lower(): name for name in bundle.models}
        member = options.member or names.get(_DECODER_MEMBER)
        decoder = model if isinstance(model, Model) else load_snapshot(select_model(snapshot, member))
        embedders = {
            input_name: load_snapshot(bundle.read_model(names[name]))
            for input_name, name in _EMBEDDER_MEMBERS.items()
            if name in names
        }
    if options.tokenizer:
        tokenizer = _read_tokenizer_file(Path(options.tokenizer), metadata)
        metadata = _add_tokenizer_configuration(Path(options.tokenizer), metadata)
    if tokenizer is None:
        raise InputError("the model has no tokenizer: pass a tokenizer.json or a SentencePiece model as --tokenizer")
    if options.chat_template:
        metadata = dataclasses.replace(metadata, chat_template=_read_text(options.chat_template))
    return Assets(decoder, embedders, tokenizer, metadata)


def _read_member(bundle: Bundle, kind: MemberKind) -> bytes | None:
    """Prefer the decoder's member to that of another model."""
    members = sorted((x for x in bundle.members if x.kind is kind), key=lambda x: x.name != _DECODER_MEMBER)
    return bytes(members[0].read().data) if members else None


def _read_bundled_tokenizer(bundle: Bundle, metadata: LlmMetadata) -> Tokenizer | None:
    if (content := _read_member(bundle, MemberKind.SENTENCEPIECE_TOKENIZER)) is not None:
        return SentencePieceTokenizer(content, metadata.maps_bytes_to_unicode)
    content = _read_member(bundle, MemberKind.HUGGING_FACE_TOKENIZER)
    return None if content is None else HuggingFaceTokenizer(content)


def _read_tokenizer_file(path: Path, metadata: LlmMetadata) -> Tokenizer:
    if path.is_dir():
        path /= "tokenizer.json" if (path / "tokenizer.json").exists() else "tokenizer.model"
    content = read_file(path).content
    try:
        if path.suffix.lower() == ".json":
            return HuggingFaceTokenizer(content)
        return SentencePieceTokenizer(content, metadata.maps_bytes_to_unicode)
    except InvalidModelError as error:
        raise error.add_context(str(path)) from None


def _add_tokenizer_configuration(directory: Path, metadata: LlmMetadata) -> LlmMetadata:
    """Take the chat template from a directory in Hugging Face's layout."""
    template_path, configuration_path = directory / "chat_template.jinja", directory / "tokenizer_config.json"
    template = None
    if template_path.exists():
        template = _read_text(template_path)
    elif configuration_path.exists():
        match parse_json(_read_text(configuration_path)):
            case {"chat_template": str(template)}:
                pass
            case {"chat_template": list(entries)}:
                template = next(
                    (x.get("template") for x in entries if isinstance(x, dict) and x.get("name") == "default"), None
                )
    return dataclasses.replace(metadata, chat_template=template or metadata.chat_template)


def _read_text(path: FilePath) -> str:
    return decode_text(read_file(path).content)
