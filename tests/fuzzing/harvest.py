"""A pytest plugin that keeps each small model that the tests make, in the directory that NNJIT_CORPUS names."""

import hashlib
import os
from pathlib import Path

import pytest

from fuzzing.nnapi_calls import encode_calls
from nnjit import nnapi, tflite

_MAX_BYTES = 1 << 13


def _save_sample(data):
    if len(data) <= _MAX_BYTES:
        directory = Path(os.environ["NNJIT_CORPUS"])
        directory.mkdir(parents=True, exist_ok=True)
        (directory / hashlib.sha256(data).hexdigest()[:16]).write_bytes(data)


@pytest.fixture(autouse=True)
def _harvest_models(monkeypatch):
    read_program, finish = tflite.read_program, nnapi.Model.finish

    def read_and_save(data):
        program = read_program(data)
        _save_sample(data)
        return program

    def finish_and_save(model):
        finish(model)
        if model.graph.depth < 3:
            _save_sample(encode_calls(model.graph))

    monkeypatch.setattr(tflite, "read_program", read_and_save)
    monkeypatch.setattr(nnapi.Model, "finish", finish_and_save)
