"""Small networks that are trained for one target and read its hidden states."""

from specdec.models.heads.assistant import AssistantHead
from specdec.models.heads.base import Heads, Signature, unit_scale
from specdec.models.heads.draft_head import DraftHead
from specdec.models.heads.eagle import EagleHead
from specdec.models.heads.eagle3 import Eagle3Head
from specdec.models.heads.medusa import MedusaHeads
from specdec.models.heads.mtp import MtpHead

__all__ = [
    "AssistantHead",
    "DraftHead",
    "Eagle3Head",
    "EagleHead",
    "Heads",
    "MedusaHeads",
    "MtpHead",
    "Signature",
    "unit_scale",
]
