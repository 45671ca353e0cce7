"""`nnjit generate` and `tools.generate`."""

import contextlib
import io
import json
import shlex
import subprocess
import sys
from functools import cache

import language_models as models
import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import CACHE_LENGTH, END, START, TURN, build_decoder, encode_message
from test_manual import find_code_blocks
from tool_models import run_cli, run_cli_expecting_error, run_cli_json

import nnjit
from nnjit import tools
from nnjit.tools import GenerationOptions, TextGenerator
from nnjit.tools.generation.metadata import parse_metadata
from nnjit.tools.generation.tokenization import HuggingFaceTokenizer, SentencePieceTokenizer
from support import Input, Output, operator, write_model
from support.bundles import (
    HUGGING_FACE_TOKENIZER,
    LLM_METADATA,
    MODEL,
    SENTENCEPIECE_TOKENIZER,
    write_litertlm,
    write_task,
)

BYTE_TOKENIZER = models.build_byte_tokenizer()
TOKENS = {1: {2: "<s>"}, 2: [{1: {1: (END,)}}]}  # LlmMetadata's start token as text, and stop token as an ID
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% generation %}{{ message.role[0] }}:{{ message.content.strip() }}{% endgeneration %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<turn>{% endif %}"""
get_plain_decoder = cache(build_decoder)


def build_bundle(decoder=None, metadata=TOKENS, extra_sections=()):
    sections = [(LLM_METADATA, encode_message(metadata)), (HUGGING_FACE_TOKENIZER, BYTE_TOKENIZER), *extra_sections]
    return write_litertlm([*sections, (MODEL, decoder or get_plain_decoder())])


def build_scripted_bundle(reply, metadata=TOKENS):
    """The model answers the empty prompt with `reply`: a list of tokens, or bytes that END follows."""
    return build_bundle(build_decoder((), [*reply, END] if isinstance(reply, bytes) else reply), metadata)


def get_prompt_text(bundle, prompt="hi", **options):
    generation = tools.generate(bundle, prompt, GenerationOptions(max_tokens=0, backend="reference", **options))
    return HuggingFaceTokenizer(BYTE_TOKENIZER).decode(generation.prompt_tokens)


def assert_matches_numpy(generator, prompt_length, **model_options):
    prompt = bytes(np.random.default_rng(prompt_length).integers(32, 127, prompt_length - 1, np.uint8)).decode()
    generation, tokens = generator(prompt, max_tokens=6), [START, *prompt.encode()]
    assert generation.prompt_tokens == tokens
    assert len(generation.tokens) == min(6, CACHE_LENGTH + 1 - prompt_length)
    for token in generation.tokens:
        assert token == models.compute_logits(tokens, **model_options)[: TURN + 1].argmax()
        tokens.append(token)


NEVER_STOP = {1: TOKENS[1], 2: [{2: "a string that is never generated"}]}


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "transposed", "mask": "float32"},
        {"layout": "transposed", "mask": None},
        {"layout": "sequence first", "mask": "bool"},
        {"layout": "sequence first", "mask": None},
        {"prefill_lengths": ()},
        {"prefill_lengths": (20, 7)},
        {"prefill_lengths": (40,)},
        {"prefill_lengths": (8,), "has_recurrent_state": True},
    ],
    ids=str,
)
def test_tokens_are_those_of_a_forward_pass_without_a_cache(options):
    generator = TextGenerator(build_bundle(build_decoder(**options), NEVER_STOP))
    for prompt_length in (1, 2, 7, 9, 10, 22, 35, 46, CACHE_LENGTH):
        assert_matches_numpy(generator, prompt_length, has_recurrent_state="has_recurrent_state" in options)


def test_reference_backend_and_dynamic_sizes(backend):
    bundle = build_bundle(build_decoder(is_dynamic=True), NEVER_STOP | {5: CACHE_LENGTH})
    assert_matches_numpy(TextGenerator(bundle, GenerationOptions(backend=backend)), 45)


def test_separate_embedders_fill_the_decoders_inputs():
    embedders = [
        (MODEL, models.build_embedder(0.25), "tf_lite_embedder"),
        (MODEL, models.build_embedder(0.75), "tf_lite_per_layer_embedder"),
    ]
    decoder = build_decoder(takes_embeddings=True)
    assert_matches_numpy(TextGenerator(build_bundle(decoder, NEVER_STOP, embedders)), 15)
    with pytest.raises(nnjit.UnsupportedError, match="input 'per_layer_embeddings' of signature 'decode' is none of"):
        TextGenerator(build_bundle(decoder, NEVER_STOP, embedders[:1]))


@pytest.mark.parametrize(
    ("token_count", "expected"),
    [
        (0, []),
        (2, [(1, 0), (1, 1)]),
        (6, [(7, 0)]),
        (28, [(20, 0), (7, 20), (1, 27)]),
        (46, [(20, 0), (20, 20), (7, 40)]),
    ],
)
def test_prefill_uses_the_cheapest_signatures(token_count, expected):
    decoder = TextGenerator(build_bundle(build_decoder((7, 20))))._decoder
    assert [(signature.length, start) for signature, start in decoder.plan_prefill(token_count)] == expected


def test_cache_limits_the_prompt_and_the_text(tmp_path):
    (path := tmp_path / "model.litertlm").write_bytes(build_bundle(None, NEVER_STOP | {5: 20}))
    assert "the prompt has 21 tokens, but the model's KV cache holds 20" in run_cli_expecting_error(
        "generate", path, "x" * 20
    )
    report = run_cli_json("generate", path, "x" * 15)
    assert (report["stop_reason"], len(report["tokens"])) == ("cache_full", 5)
    assert run_cli_json("generate", path, "x" * 15, "--max-tokens", 5)["stop_reason"] == "max_tokens"
    result = run_cli("generate", path, "x" * 15)
    assert result.status == 0 and "KV cache is full" in result.err


def test_interleaved_streams_have_their_own_caches():
    generator = TextGenerator(build_bundle(None, NEVER_STOP), GenerationOptions(max_tokens=12))
    first = generator.stream("one prompt")
    start, second = next(first), generator("another prompt")
    assert start + "".join(first) == generator("one prompt").text != second.text


def test_stream_yields_whole_characters():
    pieces = []
    generation = tools.generate(build_scripted_bundle("é 猫🐈!".encode()), "", on_text=pieces.append)
    assert pieces == ["é", " ", "猫", "🐈", "!"]
    assert (generation.text, generation.stop_reason, generation.tokens[-1]) == ("é 猫🐈!", "stop", END)


def test_invalid_bytes_are_replaced_and_an_unfinished_character_is_dropped():
    generator = TextGenerator(build_scripted_bundle(b"a\xffb" + "猫".encode()))
    assert [generator("", max_tokens=count).text for count in (5, 6)] == ["a\ufffdb", "a\ufffdb猫"]


@pytest.mark.parametrize(
    ("stop_tokens", "stop", "expected"),
    [
        ([{2: "<turn>"}], [], ["a", "b", "a", "b", "c", "."]),
        ([{2: "c"}, {2: "<turn>"}], [], ["a", "b", "a", "b"]),
        ([{2: "abc"}], [], ["ab"]),
        ([{1: {1: tuple(b"bc")}}], [], ["a", "ba"]),
        ([{2: ".<turn>\n"}, {1: {1: (TURN,)}}], [], ["a", "b", "a", "b", "c", "."]),
        ([{2: "</s>"}], ["rn>"], ["a", "b", "a", "b", "c", ".", "<tu"]),
        ([{2: "</s>"}], ["c.", "bc."], ["a", "ba"]),
        ([], [], ["a", "b", "a", "b", "c", "."]),
    ],
)
def test_stop_tokens_and_strings_never_reach_the_text(stop_tokens, stop, expected):
    bundle = build_scripted_bundle([*b"ababc.", TURN, *b"more", END], TOKENS | {2: stop_tokens})
    assert list(TextGenerator(bundle).stream("", stop=stop)) == expected


def test_command_streams_text_without_control_sequences(tmp_path):
    reply = "\x1b[2J\r\x9b\u202e[b]\t👩\u200d💻\xa0\n."
    (path := tmp_path / "model.litertlm").write_bytes(build_scripted_bundle(reply.encode()))
    result = run_cli("generate", path, "")
    assert (result.status, result.out) == (0, "\\x1b[2J\\r\\x9b\\u202e[b]\t👩\u200d💻\xa0\n.\n")
    assert result.err.startswith("prompt: 1 token; generated: 30 tokens, ") and result.err.endswith(" tokens/s\n")
    assert run_cli_json("generate", path, "")["text"] == reply


def test_command_reads_the_prompt_from_standard_input(tmp_path, monkeypatch):
    (path := tmp_path / "model.litertlm").write_bytes(build_bundle())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffé\n".encode())))
    assert run_cli_json("generate", path, "-", "--max-tokens", 0)["prompt_tokens"] == [START, *"é\n".encode()]


def test_sampling_options_and_the_bundles_defaults():
    def sample(metadata=NEVER_STOP, **options):
        return TextGenerator(build_bundle(None, metadata))("prompt", max_tokens=12, **options).tokens

    greedy, random_metadata = sample(), NEVER_STOP | {4: {1: 2, 2: 40, 3: 0.9, 4: 2.0}}
    assert greedy == sample(top_k=1) == sample(temperature=5, top_p=0.001) == sample(random_metadata, temperature=0)
    assert greedy != sample(seed=1) == sample(seed=1, temperature=1) != sample(seed=2)
    assert sample(random_metadata, seed=1) == sample(seed=1, top_k=40, top_p=0.9, temperature=2) != sample(seed=1)
    assert sample(random_metadata) != sample(random_metadata)
    assert greedy[0] not in sample(NEVER_STOP | {9: {1: (greedy[0],)}})


ROLES = {1: {1: "[u]", 2: "[/u]"}, 2: {1: "[m]", 2: "[/m]"}, 3: {1: "[s]", 2: "[/s]"}}
CHAT = [{"role": role, "content": text} for role, text in (("user", "1"), ("assistant", "2"), ("user", "3"))]


@pytest.mark.parametrize(
    ("metadata", "prompt", "options", "expected"),
    [
        ({7: TEMPLATE, 3: ROLES}, " {{ 1 }} ", {"system": "be"}, "<s>s:be</s>u:{{ 1 }}</s><turn>"),
        ({7: TEMPLATE}, CHAT, {}, "<s>u:1</s>a:2</s>u:3</s><turn>"),
        ({7: "{{ messages[0].content | tojson }}"}, "<é>", {}, '<s>"<é>"'),
        ({7: "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}"}, "hi", {}, "<s>[hi]"),
        ({7: TEMPLATE}, "hi", {"chat": False}, "<s>hi"),
        ({3: ROLES}, CHAT, {"system": "0"}, "<s>[s]0[/s][u]1[/u][m]2[/m][u]3[/u][m]"),
        ({}, "hi", {"system": "be"}, "<s>be\n\nhi"),
        ({1: {1: {1: (TURN, 0x21)}}}, "hi", {}, "<turn>!hi"),
    ],
)
def test_prompt_format(metadata, prompt, options, expected):
    assert get_prompt_text(build_bundle(None, TOKENS | metadata), prompt, **options) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "ValueError: no system role"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{{ messages.__class__.__base__.__subclasses__() }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'x' * 10**10 }}", "MemoryError"),
    ],
)
def test_template_runs_in_a_sandbox(template, message):
    with pytest.raises(nnjit.InputError, match=f"the chat template failed: .*{message}"):
        get_prompt_text(build_bundle(None, TOKENS | {7: template}))


def test_endless_template_times_out(monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_LOOP_SECONDS", "1")
    template = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(nnjit.DeadlineError, match="NNJIT_MAX_LOOP_SECONDS=1"):
        get_prompt_text(build_bundle(None, TOKENS | {7: template}))


def test_tflite_file_takes_a_tokenizer_file_or_directory(tmp_path):
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    post_processor = {
        "type": "TemplateProcessing",
        "single": [start, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
    }
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    tokenizer = models.build_byte_tokenizer(post_processor=post_processor, truncation=truncation)
    (tmp_path / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + tokenizer)
    (tmp_path / "other.jinja").write_text("other {{ messages[0].content }}")
    (path := tmp_path / "model.tflite").write_bytes(build_decoder((), [0, 0, 0, *b"ok", TURN]))
    assert "pass a tokenizer.json or a SentencePiece model as --tokenizer" in run_cli_expecting_error(
        "generate", path, "abc"
    )
    assert run_cli("generate", path, "abc", "--tokenizer", tmp_path / "tokenizer.json").out == "ok\n"
    for template in ("[{{ messages[0].content }}]", [{"name": "default", "template": "[{{ messages[0].content }}]"}]):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        assert get_prompt_text(nnjit.load(path), tokenizer=tmp_path) == "<s>[hi]"
    (tmp_path / "chat_template.jinja").write_text("({{ messages[0].content }})")
    assert get_prompt_text(path, tokenizer=tmp_path) == "<s>(hi)"
    assert get_prompt_text(path, tokenizer=tmp_path, chat_template=tmp_path / "other.jinja") == "<s>other hi"


@pytest.mark.parametrize("format_name", ["litertlm", "task", "older task", "tflite"])
def test_sentencepiece_model(format_name, tmp_path):
    content = models.build_sentencepiece_model()
    processor = sentencepiece.SentencePieceProcessor(model_proto=content)
    prompt = [1, *processor.encode("[u]the[/u]"), 2, *processor.encode("[m]")]
    decoder = build_decoder((), [*prompt[1:], *processor.encode("cat  sat 猫"), 3, 2])
    affixes, options = {1: {1: "[u]", 2: "[/u]</s>"}, 2: {1: "[m]"}}, GenerationOptions()
    metadata = encode_message({1: {1: {1: (1,)}}, 2: [{2: "<turn>"}], 3: affixes})
    if format_name == "older task":
        metadata = encode_message({2: 300, 6: "<s>", 5: ["<turn>"], 8: {2: "[u]", 3: "[/u]</s>[m]"}})
    model = write_task({"TF_LITE_PREFILL_DECODE": decoder, "TOKENIZER_MODEL": content, "METADATA": metadata}, bytes(2))
    if format_name == "litertlm":
        model = write_litertlm([(SENTENCEPIECE_TOKENIZER, content), (LLM_METADATA, metadata), (MODEL, decoder)])
    if format_name == "tflite":
        (tmp_path / "tokenizer.model").write_bytes(content)
        (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[u]{{ messages[0].content }}[/u]</s>[m]")
        model, options = decoder, GenerationOptions(tokenizer=tmp_path, stop=["<turn>"])
    generation = tools.generate(model, "the", options)
    assert (generation.prompt_tokens, generation.text) == (prompt, " cat  sat 猫")


def test_older_task_metadata():
    roles = {1: {2: "[u]", 3: "[/u]"}, 2: {2: "[m]"}}
    metadata = parse_metadata(encode_message({1: {1: 1, 2: 64}, 4: 0, 5: ["</s>"], 7: (1,), 17: roles, 18: (7,)}))
    assert (metadata.start_token, metadata.stop_tokens, metadata.maps_bytes_to_unicode) == ((0,), ["</s>", (7,)], True)
    assert metadata.affixes == {"user": ("[u]", "[/u]"), "assistant": ("[m]", "")}


def test_sentencepiece_model_over_gpt2_characters():
    text, characters = "a cat\né", models.get_byte_characters()
    mapped = "".join(characters[byte] for byte in text.encode())
    content = models.build_sentencepiece_model(mapped, add_dummy_prefix=False)
    tokenizer = SentencePieceTokenizer(content, maps_bytes_to_unicode=True)
    assert tokenizer.encode(text) == sentencepiece.SentencePieceProcessor(model_proto=content).encode(mapped)
    assert tokenizer.decode(tokenizer.encode(text + "</s>")) == text + "</s>"


def build_other_model(signature_key):
    x = Input([0.0], name="x")
    return write_model([x], [operator("NEG", [x], Output("float32", name="y"))], signatures={signature_key: None})


@pytest.mark.parametrize(
    ("build", "error_class", "message"),
    [
        (lambda: build_bundle(build_other_model("serve")), nnjit.InputError, r"no signature 'decode'.*\['serve'\]"),
        (lambda: build_bundle(build_other_model("decode")), nnjit.UnsupportedError, "must return 'logits' and a KV"),
        (lambda: build_bundle(None, {2: [{1: {1: (999,)}}]}), nnjit.InvalidModelError, r"has tokens \[999\], but"),
        (lambda: write_litertlm([(LLM_METADATA, b"\x0a\x05x")]), nnjit.InvalidModelError, "metadata is damaged"),
        (lambda: write_litertlm([(HUGGING_FACE_TOKENIZER, b"{}")]), nnjit.InvalidModelError, "not a valid tokenizer"),
        (lambda: write_litertlm([(SENTENCEPIECE_TOKENIZER, b"x")]), nnjit.InvalidModelError, "not a valid Sentence"),
    ],
)
def test_unusable_bundle_is_rejected(build, error_class, message):
    with pytest.raises(error_class, match=message):
        TextGenerator(build())


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a\udcff", {}, "the user message is not valid UTF-8 at character 1"),
        ([{"role": "user"}], {}, "message 0 must map 'role' and 'content' to strings"),
        (None, {}, "a string or a non-empty list of messages, not None"),
        (CHAT, {"chat": False}, "the prompt must be a string"),
        ("a", {"temperature": float("nan")}, "temperature must be finite and at least 0, not nan"),
        ("a", {"top_p": 1.5}, "top_p must be between 0 and 1"),
        ("a", {"stop": "end"}, "stop must be a list of non-empty strings"),
        ("a", {"threads": 2}, r"the options \['threads'\] cannot change"),
    ],
)
def test_invalid_prompt_or_option_is_named(prompt, options, message):
    with pytest.raises(nnjit.InputError, match=message):
        TextGenerator(build_bundle()).stream(prompt, **options)


def test_tokenizer_of_another_model_is_rejected(tmp_path):
    vocabulary = {"?": 0, **{str(token): token for token in range(1, 400)}}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    (path := tmp_path / "tokenizer.json").write_bytes(
        models.build_byte_tokenizer(model=model, added_tokens=[], pre_tokenizer=None, decoder=None)
    )
    with pytest.raises(nnjit.InputError, match="the prompt has token 350, but the model has 300 logits"):
        tools.generate(get_plain_decoder(), "350", GenerationOptions(tokenizer=path))


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(nnjit.UnsupportedError, match=r"needs tokenizers: run pip install '\.\[generate\]'"):
        TextGenerator(build_bundle())


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.binary(min_size=1, max_size=3)), min_size=1, max_size=3))
def test_damaged_metadata_raises_only_nnjit_errors(edits):
    metadata = bytearray(encode_message(TOKENS | {3: ROLES, 4: {1: 2, 2: 40, 3: 0.9, 4: 2.0}, 5: 20, 9: {1: (1, 2)}}))
    for offset, value in edits:
        metadata[offset % len(metadata) : offset % len(metadata) + len(value)] = value
    sections = [(LLM_METADATA, bytes(metadata)), (HUGGING_FACE_TOKENIZER, BYTE_TOKENIZER), (MODEL, get_plain_decoder())]
    with contextlib.suppress(nnjit.Error):
        assert len(tools.generate(write_litertlm(sections), "a", GenerationOptions(max_tokens=2)).tokens) <= 2


def test_manual_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smollm2.litertlm").write_bytes(build_bundle())
    (tmp_path / "smollm2.tflite").write_bytes(get_plain_decoder())
    (tmp_path / "tokenizer.json").write_bytes(BYTE_TOKENIZER)
    (commands,), (code,) = (find_code_blocks("docs/generate.md", language) for language in ("sh", "python"))
    assert [run_cli(*shlex.split(line)[1:]).status for line in commands.splitlines()] == [0, 0, 0]
    exec(code, names := {})
    assert names["report"].prompt_tokens == [START, *b"Hi.Hello!Bye."]


def test_warm_command_imports_no_compiler(tmp_path):
    (path := tmp_path / "model.litertlm").write_bytes(build_bundle())
    assert run_cli("generate", path, "a prompt").status == 0
    command = [sys.executable, "-X", "importtime", "-m", "nnjit", "generate", path, "a prompt"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "nnjit.bundles" in imports and "nnjit.compiler" not in imports
