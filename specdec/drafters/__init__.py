"""Methods of drafting tokens. With an exact verifier, none of them changes the output."""

from specdec.decoding.rounds import Plain
from specdec.drafters import lengths
from specdec.drafters.adaptive.auto import auto
from specdec.drafters.adaptive.costs import Costs
from specdec.drafters.adaptive.loading import load
from specdec.drafters.common.corpus_index import CorpusIndex
from specdec.drafters.common.translation import translate
from specdec.drafters.corpus import Corpus
from specdec.drafters.draft_block import DraftBlock
from specdec.drafters.draft_model import DraftModel
from specdec.drafters.draft_tree import DraftTree
from specdec.drafters.eagle import Eagle
from specdec.drafters.function import Function
from specdec.drafters.jacobi import Jacobi
from specdec.drafters.lookahead import Lookahead
from specdec.drafters.lookup import Lookup
from specdec.drafters.medusa import Medusa
from specdec.drafters.memory.drafter import Memory
from specdec.drafters.merge import Fallback, Merge
from specdec.drafters.recycling import Recycling

__all__ = [
    "Corpus",
    "CorpusIndex",
    "Costs",
    "DraftBlock",
    "DraftModel",
    "DraftTree",
    "Eagle",
    "Fallback",
    "Function",
    "Jacobi",
    "Lookahead",
    "Lookup",
    "Medusa",
    "Memory",
    "Merge",
    "Plain",
    "Recycling",
    "auto",
    "lengths",
    "load",
    "translate",
]
