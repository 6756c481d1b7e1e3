"""What each layer knows, and which layers a model can do without. See docs/results.md.

python experiments/layers.py --config.prompts=FILE --out=DIR [--parts=...] [--quick]
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from common.experiment import Experiment, load
from common.parts import Part, launch_parts
from common.tables import Row

import specdec
from specdec import training
from specdec.analysis import exits, probe_plots, quality
from specdec.analysis.probes import Closeness, Probe
from specdec.early_exit import View

_ANSWERING = ("target", "prompts", "count", "longest", "max_new_tokens")
_SEARCHED, _HELD_OUT = 0, 1
_probed = functools.cache(lambda name, quantize, texts: Probe(load(name, quantize=quantize), texts))


def _prompts(experiment: Experiment, half: int) -> list:
    return experiment.prompts(2 * experiment.config.count, experiment.config.longest)[half::2]


def _probe(experiment: Experiment, half: int, role: str = "target") -> Probe:
    """A model's hidden states on the target's greedy answers."""

    def answer() -> list:
        results = experiment.answers(_prompts(experiment, half), specdec.Sampling())
        return [(result.prompt_tokens, result.tokens) for result in results]

    texts = experiment.cached(f"answers-{half}", _ANSWERING, answer)
    return _probed(*experiment.config[role], tuple(training.Example(*map(tuple, x)) for x in texts))


def _columns(closeness: Closeness, name: str = "") -> Row:
    return {f"{name}agreement": 100 * closeness.agreement, f"{name}KL": closeness.kl}


def tuned_lens(experiment: Experiment) -> Iterator[Row]:
    """The logit lens and a tuned lens on held-out text. Agreement is in percent."""
    config = experiment.config
    model = load(config.lens_model, native=False, dtype="float32")
    texts = sorted(experiment.texts(), key=lambda text: (-len(text), text))
    encoded = [model.info.tokenizer.encode(text) for text in texts[: sum(config.lens_texts)]]
    starts = dict.fromkeys(tuple(ids[: config.lens_tokens + 1]) for ids in encoded)
    examples = [training.Example(ids[:1], ids[1:]) for ids in starts]
    examples = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
    held, seen = examples[: config.lens_texts[1]], examples[config.lens_texts[1] :]
    objective = training.TunedLens(model, range(model.config.layers))
    heads = load(experiment.train("lens", objective, seen, **config.lens))

    probe = Probe(load(config.lens_model), held)
    plain, tuned = probe.lens(), probe.lens(heads)
    curves = {"logit lens": plain, "tuned lens": tuned}
    experiment.write_figure("lenses.png", probe_plots.lenses(curves))
    experiment.write_figure("tuned_picture.png", probe_plots.picture(probe.picture(0, heads)))
    for layer in plain:
        yield (
            {"layers run": layer}
            | _columns(plain[layer], "logit ")
            | _columns(tuned[layer], "tuned ")
        )


def logit_lens(experiment: Experiment) -> Iterator[Row]:
    """The target's untrained exits, on its own answers. Agreement is in percent."""
    probe = _probe(experiment, _HELD_OUT)
    experiment.write_figure("picture.png", probe_plots.picture(probe.picture()))
    return ({"layers run": layer} | _columns(each) for layer, each in probe.lens().items())


def _damage(experiment: Experiment) -> dict[int | str, Closeness]:
    def measure() -> list:
        found = _probe(experiment, _SEARCHED).damage()
        return [dataclasses.astuple(each) for each in found.values()]

    stored = experiment.cached("damage", _ANSWERING, measure)
    return {layer: Closeness(*each) for layer, each in enumerate(stored)}


def damage(experiment: Experiment) -> Iterator[Row]:
    """The target without each single layer. Agreement is in percent."""
    found = _damage(experiment)
    experiment.write_figure("damage_by_layer.png", probe_plots.damage(found))
    return ({"skipped": layer} | _columns(each) for layer, each in found.items())


def coherence(experiment: Experiment) -> Iterator[Row]:
    """The target without a set of layers, on prompts that the search has not seen."""
    target, config = experiment.model("target"), experiment.config
    prompts = _prompts(experiment, _HELD_OUT)
    depth, count = target.config.layers, config.skipped

    def search() -> tuple:
        probe = _probe(experiment, _SEARCHED)
        return list(probe.search(count, _damage(experiment), config.shortlist))[-1]

    sets = {
        "none": [],
        "searched": experiment.cached("search", (*_ANSWERING, "skipped", "shortlist"), search),
        "the first": range(count),
        "the last": range(depth - count, depth),
    }
    for name, skip in sets.items():
        view, probe = View(target, skip), _probe(experiment, _HELD_OUT)
        answers = probe.examples
        if skip:
            results = specdec.generate(view, prompts, max_new_tokens=config.max_new_tokens)
            answers = [training.Example(result.prompt_tokens, result.tokens) for result in results]
        repetitive = sum(quality.is_repetitive(each.answer) for each in answers)
        yield {
            "skipped": name,
            "layers": " ".join(map(str, skip)),
            **_columns(probe.without(skip)),
            "perplexity under the whole model": exits.fidelity(target, answers).perplexity,
            "repetitive answers": f"{repetitive} of {len(answers)}",
        }
        texts = (repr(target.info.tokenizer.decode(each.answer)) for each in answers)
        experiment.write_text(f"answers without {name}.txt", "\n".join(texts) + "\n")


def similarity(experiment: Experiment) -> Iterator[Row]:
    """For each hidden state of the target, the draft's most similar one, by CKA."""
    found = _probe(experiment, _HELD_OUT).similarity(_probe(experiment, _HELD_OUT, "draft"))
    figure = probe_plots.similarity(found, experiment.label("target"), experiment.label("draft"))
    experiment.write_figure("cka.png", figure)
    for layer, row in enumerate(found):
        yield {"layers run": layer, "draft's layers": int(row.argmax()), "CKA": float(row.max())}


if __name__ == "__main__":
    launch_parts(
        "layers",
        [
            Part(tuned_lens, "layers run", [["logit KL", "tuned KL"]]),
            Part(logit_lens, "layers run", [["agreement"], ["KL"]]),
            Part(damage, "skipped", [["agreement"], ["KL"]]),
            Part(coherence, "skipped", [["agreement"], ["KL"]]),
            Part(similarity, "layers run", [["draft's layers"], ["CKA"]]),
        ],
    )
