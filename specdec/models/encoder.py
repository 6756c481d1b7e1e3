"""Encoder-decoder models: an encoder on the common layers, in front of the decoder stack."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec import ops
from specdec.contracts import Model, ModelInfo, Nodes, Scores, Source
from specdec.contracts.model import ModelWrapper
from specdec.errors import SpecdecError
from specdec.models.config import TransformerConfig
from specdec.models.cross_attention import CrossAttention, SourceKV
from specdec.models.layers import Hidden
from specdec.models.sharding import fetch
from specdec.models.transformer import KVCache, Transformer
from specdec.ops.rows import select
from specdec.pytrees import pytree, static, tree_bytes


@pytree
class EncoderCache:
    """The decoder's cache, and the encoder's output, which a draft model may share."""

    decoder: KVCache
    encoded: Hidden
    fingerprint: str = static()
    """That of the encoder."""
    notes: Any = None
    """What a family works out from the source besides."""


@pytree
class EncoderDecoder(ModelWrapper):
    """`condition` runs the encoder, and every other method is the decoder's.

    A published decoder layer is two layers of `model`: self-attention alone, and then
    cross-attention with the MLP.
    """

    model: Transformer
    encoder: dict[str, Any] = dataclasses.field(repr=False)
    encoder_config: TransformerConfig = static()
    fingerprint: str = static()
    """Equal for models with the same encoder."""
    info: ModelInfo = static(default=ModelInfo())

    has_encoder = True
    is_paged = False  # The encoder's work goes by the capacity.

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def native(self) -> bool:
        return self.model.native

    @property
    def dtype(self) -> str:
        return self.model.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the weights take."""
        return self.model.nbytes + tree_bytes(self.encoder)

    def init_cache(self, batch: int, capacity: int, slots: int) -> EncoderCache:
        cache = self.model.init_cache(batch, capacity, slots)
        size = next(x.kv.keys.shape[2] for x in cache.layers if isinstance(x, SourceKV))
        encoded = jnp.zeros((batch, size, self.encoder_config.width), self.dtype)
        return EncoderCache(cache, encoded, self.fingerprint)

    def condition(self, cache: EncoderCache, source: Source) -> EncoderCache:
        size, given = cache.encoded.shape[1], source.target_cache
        count = self._encoded_length(source, size)
        is_shared = isinstance(given, EncoderCache) and given.fingerprint == self.fingerprint
        if is_shared and given.encoded.shape == cache.encoded.shape:
            encoded = given.encoded.astype(self.dtype)
        else:
            encoded = self._encode(self._embed_source(source, size), count)
        layers = list(cache.decoder.layers)
        for i, arrays in enumerate(self.model.params["layers"]):
            if isinstance(mixer := self.model.config.layer(i).mixer, CrossAttention):
                arrays, encoded = fetch(arrays, encoded)
                layers[i] = mixer.read_source(self.model.weights(arrays, count), encoded, layers[i])
        return dataclasses.replace(
            cache,
            decoder=dataclasses.replace(cache.decoder, layers=tuple(layers)),
            encoded=select(count > 0, encoded, cache.encoded),
        )

    def extend(
        self, cache: EncoderCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, EncoderCache]:
        if taps:
            raise unsupported("A drafter that reads hidden states", type(self).__name__)
        scores, decoder = self._decoder.extend(cache.decoder, nodes)
        return scores, dataclasses.replace(cache, decoder=decoder)

    def commit(self, cache: EncoderCache, count: Array, path: Array | None = None) -> EncoderCache:
        return dataclasses.replace(cache, decoder=self.model.commit(cache.decoder, count, path))

    @property
    def _decoder(self) -> Transformer:
        return self.model

    @abc.abstractmethod
    def _encoded_length(self, source: Source, size: int) -> Int[Array, " B"]:
        """How many of the encoder's `size` positions each row fills. Refuses a wrong source."""

    @abc.abstractmethod
    def _embed_source(self, source: Source, size: int) -> Hidden:
        """The `size` hidden states that enter the encoder's first layer."""

    def _encode(self, hidden: Hidden, count: Int[Array, " B"]) -> Hidden:
        hidden = hidden.astype(self.dtype)
        for i, arrays in enumerate(self.encoder["layers"]):
            arrays, hidden = fetch(arrays, hidden)
            layer = self.encoder_config.layer(i)
            hidden, _ = layer(self.model.weights(arrays, count), hidden, None, None)
        return ops.normalize(hidden, self.model.weights(self.encoder).norm("final_norm"))


@dataclasses.dataclass(frozen=True)
class RelativeConfig(TransformerConfig):
    """A stack whose attention tells positions apart by itself."""

    has_position_table = False


@pytree
class T5(EncoderDecoder):
    """The source is text, which the encoder embeds with the decoder's table."""

    start: int = static(default=0)
    """The token with which the decoder starts."""

    def _encoded_length(self, source: Source, size: int) -> Int[Array, " B"]:
        if not source.is_text:
            raise SpecdecError(f"T5's source must be token ids, not {source.values.dtype} values.")
        return jnp.clip(source.length, 0, min(size, source.values.shape[1]))

    def _embed_source(self, source: Source, size: int) -> Hidden:
        return ops.embed(self.model.params["embedding"]["weight"], resized(source.values, size))


def resized(values: Array, size: int) -> Array:
    """Cuts the rows to `size` values, or pads them with zeros."""
    return jnp.pad(values[:, :size], ((0, 0), (0, max(size - values.shape[1], 0))))


def unsupported(what: str, name: str) -> SpecdecError:
    return SpecdecError(
        f"{what} does not work with an encoder-decoder model such as {name}. Such a model can "
        "generate and be benchmarked, with a draft model of its family or a drafter without one."
    )


def refuse_encoder(model: object, what: str) -> None:
    """Raises if `model` has an encoder, with which `what` cannot work."""
    if isinstance(model, Model) and model.has_encoder:
        raise unsupported(what, model.info.name)
