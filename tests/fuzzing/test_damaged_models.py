"""A damaged model gives a result or an nnjit.Error. NNJIT_CORPUS may name a directory of samples to damage."""

import os
from pathlib import Path

from fuzzing.damage import draw_damage, draw_sample, load_and_run
from fuzzing.harness import fuzz
from fuzzing.models import draw_model
from fuzzing.nnapi_calls import encode_calls, replay_calls
from fuzzing.sampler import Sampler, make_strategy
from support import assert_same

CORPUS = sorted(Path(os.environ["NNJIT_CORPUS"]).iterdir()) if "NNJIT_CORPUS" in os.environ else []


def draw_damaged_copies(sampler):
    sample = draw_sample(sampler, CORPUS)
    return [draw_damage(sampler, sample) for _ in range(sampler.draw_integer(1, 30))]


@fuzz(60, copies=make_strategy(draw_damaged_copies))
def test_damaged_models(copies):
    for data in copies:
        load_and_run(data)


def test_damage_leaves_some_models_runnable_and_others_not():
    sampler = Sampler.from_seed(0)
    sample = draw_sample(sampler)
    assert load_and_run(sample)
    assert {load_and_run(draw_damage(sampler, sample)) for _ in range(30)} == {False, True}


def test_encoded_calls_build_the_same_model():
    model = draw_model(Sampler.from_seed(0), ["nnapi"], 8, 8)
    rebuilt = replay_calls(encode_calls(model.load().graph)).compile(backend="reference")
    assert_same(rebuilt.run(*(x.value for x in model.inputs)), [x.value for x in model.outputs])
