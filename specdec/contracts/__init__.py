"""What models, drafters and verifiers promise each other.

Axes: `B` rows of the batch, `T` tokens in one pass, `S` tentative slots of a cache, `N` slots of
a proposal, `D` its greatest depth, `C` the capacity of a text, `V` the vocabulary, `H` the hidden
width. Token ids, indices and counts are int32.
"""

from specdec.contracts.distributions import Distributions
from specdec.contracts.drafter import Context, Drafter, Review, State
from specdec.contracts.history import History
from specdec.contracts.model import (
    Cache,
    Drawing,
    HeadStart,
    Model,
    ModelInfo,
    Nodes,
    Scores,
    TextCodec,
)
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.contracts.trees import MOST_SLOTS, ROOT, Proposal, Shape
from specdec.contracts.verifier import Outcome, Verifier

__all__ = [
    "MOST_SLOTS",
    "ROOT",
    "Cache",
    "Context",
    "Distributions",
    "Drafter",
    "Drawing",
    "HeadStart",
    "History",
    "Model",
    "ModelInfo",
    "Nodes",
    "Noise",
    "Outcome",
    "Proposal",
    "Review",
    "Sampling",
    "Scores",
    "Shape",
    "State",
    "TextCodec",
    "Verifier",
]
