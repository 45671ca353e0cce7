"""Drives a language model through the CompiledModel API of nnjit or of LiteRT.

As a script, it measures one runtime in a fresh process, and prints JSON. It imports only that runtime, since imports
count towards the peak memory.
"""

import json
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

DECODE_STEP_COUNT, PREFILL_RUN_COUNT = 32, 3
LOGIT_STRIDE = 101  # only a sample of the logits is reported


def import_api(runtime):
    if runtime == "nnjit":
        import nnjit.litert as api
    else:
        import ai_edge_litert.compiled_model as api
    return api


class Decoder:
    """The model has `decode`, a `prefill` signature, a mask input, and cache tensors that are updated in place."""

    def __init__(self, runtime, path, threads=1, precision="full"):
        api = import_api(runtime)
        cpu_options = api.CpuOptions(num_threads=threads, **({"precision": precision} if runtime == "nnjit" else {}))
        self._model = model = api.CompiledModel.from_file(str(path), options=api.Options(cpu_options=cpu_options))
        signatures = model.get_signature_list()
        self._prefill_key = next(key for key in signatures if key.startswith("prefill"))
        details = model.get_input_tensor_details("decode")
        cache = {}
        for name in set(signatures["decode"]["inputs"]) & set(signatures["decode"]["outputs"]):
            cache[name] = model.create_input_buffer_by_name("decode", name)
            cache[name].write(np.zeros(details[name]["shape"], details[name]["dtype"]))
        self._buffers = {
            key: [
                {name: cache.get(name) or create_buffer(key, name) for name in signatures[key][side]}
                for side, create_buffer in (
                    ("inputs", model.create_input_buffer_by_name),
                    ("outputs", model.create_output_buffer_by_name),
                )
            ]
            for key in (self._prefill_key, "decode")
        }
        self.prefill_length, self.cache_length = model.get_input_tensor_details(self._prefill_key)["mask"]["shape"][-2:]
        self.vocabulary_size = model.get_output_tensor_details("decode")["logits"]["shape"][-1]

    def prefill(self, tokens):
        """Process the first `prefill_length` tokens of a sequence."""
        self._run(self._prefill_key, tokens[: self.prefill_length], 0)

    def decode(self, token, position):
        """Return the logits of the next token."""
        return self._run("decode", [token], position)["logits"].read(self.vocabulary_size, np.float32)

    def _run(self, key, tokens, start):
        inputs, outputs = self._buffers[key]
        positions = np.arange(start, start + len(tokens), dtype=np.int32)
        inputs["tokens"].write(np.int32(tokens))
        inputs["input_pos"].write(positions)
        inputs["mask"].write(np.float32(-1e30) * (np.arange(self.cache_length) > positions[:, None]))
        self._model.run_by_name(key, inputs, outputs)
        return outputs


def measure_call(function, *arguments):
    """Return the seconds that the call takes, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def measure_decoder(runtime, path, threads):
    """The time to the first token covers importing the runtime, loading the model, one prefill and one decode step."""
    load_seconds, decoder = measure_call(Decoder, runtime, path, threads)
    tokens = np.random.default_rng(0).integers(decoder.vocabulary_size // 4, size=decoder.cache_length)
    prefill_seconds = [measure_call(decoder.prefill, tokens)[0] for _ in range(1 + PREFILL_RUN_COUNT)]
    decode_seconds, logits = [], []
    for position in range(decoder.prefill_length, decoder.prefill_length + 1 + DECODE_STEP_COUNT):
        seconds, step_logits = measure_call(decoder.decode, tokens[position], position)
        decode_seconds.append(seconds)
        logits += step_logits[::LOGIT_STRIDE].tolist()
    return {
        "prefill": statistics.median(prefill_seconds[1:]) / decoder.prefill_length,
        "decode": statistics.median(decode_seconds[1:]),
        "first_token": load_seconds + prefill_seconds[0] + decode_seconds[0],
        "memory": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024,
        "load": load_seconds,
        "logits": logits,
    }


if __name__ == "__main__":
    print(json.dumps(measure_decoder(*json.loads(sys.argv[1]))))
