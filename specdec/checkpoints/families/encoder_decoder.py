"""What the encoder-decoder families share: two stacks, each with its own tensor names."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.contracts import ModelInfo
from specdec.models.config import declare_parameters
from specdec.models.encoder import EncoderDecoder
from specdec.models.parameters import Module
from specdec.models.precision import Precision


@dataclasses.dataclass(frozen=True)
class EncoderDecoderBlueprint:
    encoder: TransformerBlueprint
    decoder: TransformerBlueprint
    make: Callable[..., EncoderDecoder]
    """Takes the fields of `EncoderDecoder`."""
    stem: Mapping[str, Module] = dataclasses.field(default_factory=dict)
    """The encoder's modules before its first layer."""
    table_copies: tuple[str, ...] = ()
    """Other names under which the embedding may be saved, instead of its own or besides."""

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    def recipes(self) -> Any:
        encoder = declare_parameters(self.encoder.config) | dict(self.stem)
        del encoder["embedding"]
        decoder = declare_parameters(self.decoder.config)
        # The checkpoint gives one number to each pair of the decoder's layers.
        halves = decoder["layers"]
        pairs = tuple(a | b for a, b in zip(halves[::2], halves[1::2], strict=True))
        found = self.decoder.recipes(decoder | {"layers": pairs})
        layers = tuple(
            {name: found["layers"][i // 2][name] for name in half} for i, half in enumerate(halves)
        )
        return {"encoder": self.encoder.recipes(encoder), "decoder": found | {"layers": layers}}

    def adapt(self, tensors: Tensors) -> tuple["EncoderDecoderBlueprint", Tensors]:
        found = dict(tensors)
        for name in self.table_copies:
            if name in found:
                found.setdefault(
                    f"{self.decoder.naming.modules['embedding']}.weight", found.pop(name)
                )
        decoder, adapted = self.decoder.adapt(found)
        return dataclasses.replace(self, decoder=decoder), adapted

    def build(self, params: Any, precision: Precision, info: ModelInfo) -> EncoderDecoder:
        return self.make(
            model=self.decoder.build(params["decoder"], precision, info),
            encoder=params["encoder"],
            encoder_config=self.encoder.config,
            fingerprint=_fingerprint(params["encoder"]),
            info=info,
        )


def _fingerprint(encoder: Any) -> str:
    """A digest of the norms and biases, which no precision changes but training does.

    They are rounded to float16, in which distilled models publish their teacher's encoder.
    """
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(encoder):
        if leaf.ndim == 1:
            digest.update(np.asarray(leaf).astype(np.float16).tobytes())
    return digest.hexdigest()
