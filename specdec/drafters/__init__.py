"""Ways of guessing. None of them changes the output."""

from specdec.decoding.rounds import Plain
from specdec.drafters import lengths
from specdec.drafters.automatic import auto
from specdec.drafters.corpus import Corpus
from specdec.drafters.corpus_index import CorpusIndex
from specdec.drafters.costs import Costs
from specdec.drafters.draft_model import DraftModel
from specdec.drafters.draft_tree import DraftTree
from specdec.drafters.eagle import Eagle
from specdec.drafters.function import Function
from specdec.drafters.jacobi import Jacobi
from specdec.drafters.lookahead import Lookahead
from specdec.drafters.lookup import Lookup
from specdec.drafters.medusa import Medusa
from specdec.drafters.merge import Fallback, Merge
from specdec.drafters.recycling import Recycling
from specdec.drafters.translation import translate

__all__ = [
    "Corpus",
    "CorpusIndex",
    "Costs",
    "DraftModel",
    "DraftTree",
    "Eagle",
    "Fallback",
    "Function",
    "Jacobi",
    "Lookahead",
    "Lookup",
    "Medusa",
    "Merge",
    "Plain",
    "Recycling",
    "auto",
    "lengths",
    "translate",
]
