"""What models, drafters, verifiers and logits processors promise each other.

In each round, a `Drafter` proposes a tree of draft tokens, the target `Model` scores all of them in
one forward pass, and a `Verifier` accepts one path and draws a bonus token after it. That term also
covers the token that replaces a rejected one. The *root* of the tree is the last token of the text
so far, which is not yet in the target's KV cache. A *slot* is the index of a draft token. Arrays
that also cover the root have it at index 0, and slot `i` at `i + 1`.

Axes: `B` rows of the batch, `T` tokens in one forward pass, `S` tentative slots of a KV cache, `N`
slots of a proposal, `D` its greatest depth, `C` the capacity of a text, `V` the vocabulary, `H` the
hidden width. Token ids, indices and counts are int32.
"""

from specdec.contracts.distributions import Distributions
from specdec.contracts.drafter import Context, Drafter, DrafterWrapper, Review, State
from specdec.contracts.history import History, Source
from specdec.contracts.model import (
    Cache,
    Drawing,
    HeadStart,
    Model,
    Nodes,
    Scores,
)
from specdec.contracts.model_info import ModelInfo, TextCodec
from specdec.contracts.noise import Noise
from specdec.contracts.processor import Processor, Processors
from specdec.contracts.sampling import Sampling
from specdec.contracts.taps import Taps
from specdec.contracts.trees import MOST_SLOTS, ROOT, Proposal, Shape
from specdec.contracts.verifier import Outcome, Verifier
