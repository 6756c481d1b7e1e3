"""What makes a run another run."""

import dataclasses

import jax

from specdec import ModelInfo
from specdec.models import TransformerConfig, random_transformer
from specdec.storage.identity import as_json, differences
from specdec.training import Example
from specdec.training.examples import data_identity
from specdec.training.runs import identify


def test_any_weight_and_the_end_of_an_answer_count():
    model = random_transformer(TransformerConfig(16, 32, 2, 2, 1, 16, 32), native=False)
    model = dataclasses.replace(model, info=ModelInfo(eos_ids=(2, 3)))
    first, last = model.params["layers"]
    layers = type(model.params["layers"])([jax.tree.map(lambda x: x + 1, first), last])
    tuned = dataclasses.replace(model, params=model.params | {"layers": layers})

    def identity(model, end):
        return {"model": identify(model), "data": data_identity([Example([5], [6, end])], model)}

    stored = as_json(identity(model, 2))
    assert not differences(stored, identity(model, 2))
    assert differences(stored, identity(tuned, 3)).keys() == {"model", "data"}
