"""The KL divergence of quantised SmolLM2-135M-Instruct files from the float model, with nnjit and with XNNPACK.

The float model runs in NumPy, on weights that are downloaded from Hugging Face. Exits 1 if a target is missed.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - lets NumPy read the bfloat16 weights
import numpy as np

from benchmarks import targets
from benchmarks.decoder import Decoder
from benchmarks.report import LITERT, format_table
from benchmarks.samples import add_modern_argument
from nnjit.tools.generation.tokenization import HuggingFaceTokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_PATH = Path(__file__).with_name("divergence_text.txt")


def compute_float_logits(weights, configuration, tokens):
    """Return the logits after each token, for a Llama model with tied embeddings."""
    length, head_count = len(tokens), configuration["num_attention_heads"]
    head_size = configuration["hidden_size"] // head_count
    angles = np.outer(np.arange(length), configuration["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size))
    rotations = np.exp(1j * angles).astype(np.complex64)

    def get_weights(name):
        return weights[f"model.{name}.weight"].astype(np.float32)

    def normalize(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + configuration["rms_norm_eps"]) * get_weights(name)

    def project_heads(x, name):
        heads = (x @ get_weights(name).T).reshape(length, -1, head_size).transpose(1, 0, 2)
        return heads.repeat(head_count // len(heads), axis=0)

    def rotate(x):
        real, imaginary = np.split(x, 2, axis=-1)
        return ((real + 1j * imaginary) * rotations).view(np.float32)

    hidden = get_weights("embed_tokens")[tokens]
    for layer in (f"layers.{index}" for index in range(configuration["num_hidden_layers"])):
        x = normalize(hidden, f"{layer}.input_layernorm")
        query, key, value = (project_heads(x, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        scores = np.where(np.tri(length, dtype=bool), rotate(query) @ rotate(key).mT / head_size**0.5, -np.inf)
        attended = (np.exp(compute_log_softmax(scores)) @ value).transpose(1, 0, 2).reshape(length, -1)
        hidden = hidden + attended @ get_weights(f"{layer}.self_attn.o_proj").T
        x = normalize(hidden, f"{layer}.post_attention_layernorm")
        gate, up = (x @ get_weights(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        hidden = hidden + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ get_weights(f"{layer}.mlp.down_proj").T
    return normalize(hidden, "norm") @ get_weights("embed_tokens").T


def compute_log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def compute_divergence(expected_logits, actual_logits):
    """Return KL(expected || actual) in nats."""
    expected, actual = (compute_log_softmax(x.astype(np.float64)) for x in (expected_logits, actual_logits))
    return np.exp(expected) @ (expected - actual)


def measure_divergence(decoder, tokens, float_logits):
    """Prefill once and decode the remaining tokens. Return the mean divergence, and how often the best tokens agree."""
    decoder.prefill(tokens)
    steps = []
    for position in range(decoder.prefill_length, len(tokens)):
        expected, actual = float_logits[position], decoder.decode(tokens[position], position)
        steps.append((compute_divergence(expected, actual), expected.argmax() == actual.argmax()))
    return np.mean(steps, axis=0)


def main():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    parser = argparse.ArgumentParser(description=__doc__)
    add_modern_argument(parser)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", choices=["full", "relaxed"], default="full")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.modern.glob("smollm2_135m*.tflite")) if arguments.modern else []):
        parser.error("--modern or MODERN must be a directory with smollm2_135m*.tflite files")
    weights_path, configuration_path, tokenizer_path = (
        Path(hf_hub_download(REPOSITORY, name)) for name in ("model.safetensors", "config.json", "tokenizer.json")
    )
    tokens = HuggingFaceTokenizer(tokenizer_path.read_bytes()).encode(TEXT_PATH.read_text("utf-8"))
    float_logits = compute_float_logits(load_file(weights_path), json.loads(configuration_path.read_text()), tokens)
    rows, ratios = [], []
    for path in paths:
        (litert_divergence, litert_agreement), (divergence, agreement) = (
            measure_divergence(Decoder(runtime, path, arguments.threads, arguments.precision), tokens, float_logits)
            for runtime in (LITERT, "nnjit")
        )
        ratios.append(ratio := divergence / litert_divergence)
        divergences = f"{litert_divergence:.4f}", f"{divergence:.4f} ({ratio:.2f}x)"
        rows.append([path.stem, *divergences, f"{litert_agreement:.1%}", f"{agreement:.1%}"])
    headings = ["Model", "XNNPACK, nats", "nnjit, nats", "XNNPACK, same best token", "nnjit, same best token"]
    print(f"Means over the decode steps of a text of {len(tokens)} tokens\n\n{format_table(headings, rows)}")
    is_met = all(ratio <= targets.MAX_DIVERGENCE_RATIO for ratio in ratios)
    print(f"largest ratio: {max(ratios):.2f}x, {'meets' if is_met else 'MISSES'} {targets.MAX_DIVERGENCE_RATIO}x")
    return 0 if is_met else 1


if __name__ == "__main__":
    raise SystemExit(main())
