"""What each layer knows, and which layers a model can do without. See docs/early-exit.md.

python experiments/layers.py --config.prompts=FILE --out=DIR [--parts=...] [--quick]
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from exit_lab import kept, out, train
from lab import Lab, load
from studies import Row, Study, launch

import specdec
from specdec import training
from specdec.analysis import exits, probe_plots, quality
from specdec.analysis.probes import Closeness, Probe
from specdec.early_exit import View

_ANSWERING = ("target", "prompts", "count", "longest", "max_new_tokens")
_SEARCHED, _HELD_OUT = 0, 1
_probed = functools.cache(lambda name, quantize, texts: Probe(load(name, quantize=quantize), texts))


def _prompts(lab: Lab, half: int) -> list:
    return lab.prompts(2 * lab.config.count, lab.config.longest)[half::2]


def _probe(lab: Lab, half: int, role: str = "target") -> Probe:
    """A model's states on the target's greedy answers."""

    def answer() -> list:
        results = lab.answers(_prompts(lab, half), specdec.Sampling())
        return [(result.prompt_tokens, result.tokens) for result in results]

    texts = kept(lab, f"answers-{half}", _ANSWERING, answer)
    return _probed(*lab.config[role], tuple(training.Example(*map(tuple, x)) for x in texts))


def _columns(closeness: Closeness, name: str = "") -> Row:
    return {f"{name}agreement": 100 * closeness.agreement, f"{name}KL": closeness.kl}


def tuned_lens(lab: Lab) -> Iterator[Row]:
    """The logit lens and a tuned lens on held-out text. Agreement is in percent."""
    config = lab.config
    model = load(config.lens_model, native=False, dtype="float32")
    texts = sorted({str(r.first_prompt()) for r in lab.records()}, key=lambda t: (-len(t), t))
    encoded = [model.info.tokenizer.encode(text) for text in texts[: sum(config.lens_texts)]]
    starts = dict.fromkeys(tuple(ids[: config.lens_tokens + 1]) for ids in encoded)
    examples = [training.Example(ids[:1], ids[1:]) for ids in starts]
    examples = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
    held, seen = examples[: config.lens_texts[1]], examples[config.lens_texts[1] :]
    objective = training.TunedLens(model, range(model.config.layers))
    heads = load(train("lens", objective, seen, **config.lens))

    probe = Probe(load(config.lens_model), held)
    plain, tuned = probe.lens(), probe.lens(heads)
    curves = {"logit lens": plain, "tuned lens": tuned}
    probe_plots.lenses(curves).savefig(out("lenses.png"), dpi=90)
    probe_plots.picture(probe.picture(0, heads)).savefig(out("tuned_picture.png"), dpi=90)
    for layer in plain:
        yield (
            {"layers run": layer}
            | _columns(plain[layer], "logit ")
            | _columns(tuned[layer], "tuned ")
        )


def logit_lens(lab: Lab) -> Iterator[Row]:
    """The target's untrained exits, on its own answers. Agreement is in percent."""
    probe = _probe(lab, _HELD_OUT)
    probe_plots.picture(probe.picture()).savefig(out("picture.png"), dpi=90)
    return ({"layers run": layer} | _columns(each) for layer, each in probe.lens().items())


def _damage(lab: Lab) -> dict[int | str, Closeness]:
    def measure() -> list:
        return [dataclasses.astuple(each) for each in _probe(lab, _SEARCHED).damage().values()]

    return {i: Closeness(*x) for i, x in enumerate(kept(lab, "damage", _ANSWERING, measure))}


def damage(lab: Lab) -> Iterator[Row]:
    """The target without each single layer. Agreement is in percent."""
    found = _damage(lab)
    probe_plots.damage(found).savefig(out("damage_by_layer.png"), dpi=90)
    return ({"left out": layer} | _columns(each) for layer, each in found.items())


def coherence(lab: Lab) -> Iterator[Row]:
    """The target without a set of layers, on prompts that the search has not seen."""
    target, config, prompts = lab.model("target"), lab.config, _prompts(lab, _HELD_OUT)
    depth, count = target.config.layers, config.skipped

    def search() -> tuple:
        return list(_probe(lab, _SEARCHED).search(count, _damage(lab), config.shortlist))[-1]

    sets = {
        "none": [],
        "searched": kept(lab, "search", (*_ANSWERING, "skipped", "shortlist"), search),
        "the first": range(count),
        "the last": range(depth - count, depth),
    }
    for name, skip in sets.items():
        view, probe = View(target, skip), _probe(lab, _HELD_OUT)
        answers = probe.examples
        if skip:
            results = specdec.generate(view, prompts, max_new_tokens=config.max_new_tokens)
            answers = [training.Example(result.prompt_tokens, result.tokens) for result in results]
        yield {
            "left out": name,
            "layers": " ".join(map(str, skip)),
            **_columns(probe.without(skip)),
            "perplexity under the whole model": exits.fidelity(target, answers).perplexity,
            "loops": f"{sum(quality.is_repetitive(a.answer) for a in answers)} of {len(answers)}",
        }
        texts = (repr(target.info.tokenizer.decode(each.answer)) for each in answers)
        out(f"answers without {name}.txt").write_text("\n".join(texts) + "\n", "utf-8")


def similarity(lab: Lab) -> Iterator[Row]:
    """For each state of the target, the draft's most similar one, by CKA."""
    found = _probe(lab, _HELD_OUT).similarity(_probe(lab, _HELD_OUT, "draft"))
    figure = probe_plots.similarity(found, lab.label("target"), lab.label("draft"))
    figure.savefig(out("cka.png"), dpi=90)
    for layer, row in enumerate(found):
        yield {"layers run": layer, "draft's layers": int(row.argmax()), "CKA": float(row.max())}


if __name__ == "__main__":
    launch(
        "layers",
        [
            Study(tuned_lens, "layers run", [["logit KL", "tuned KL"]]),
            Study(logit_lens, "layers run", [["agreement"], ["KL"]]),
            Study(damage, "left out", [["agreement"], ["KL"]]),
            Study(coherence, "left out", [["agreement"], ["KL"]]),
            Study(similarity, "layers run", [["draft's layers"], ["CKA"]]),
        ],
    )
