"""Small networks that are trained for one target and read its hidden states."""

from specdec.models.heads.base import Heads, Signature, unit_scale
from specdec.models.heads.draft_head import DraftHead
from specdec.models.heads.eagle import EagleHead
from specdec.models.heads.eagle3 import Eagle3Head
from specdec.models.heads.medusa import MedusaHeads

__all__ = [
    "DraftHead",
    "Eagle3Head",
    "EagleHead",
    "Heads",
    "MedusaHeads",
    "Signature",
    "unit_scale",
]
