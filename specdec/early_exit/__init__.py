"""Models that stop early: lossy as a target, exact as a draft. See docs/early-exit.md."""

from specdec.early_exit.heads import ExitHeads
from specdec.early_exit.model import EarlyExit
from specdec.early_exit.policies import Calm, Confirm, Converged, Exit, Policy, Ponder
from specdec.early_exit.self_draft import SelfDraft
from specdec.early_exit.views import View

__all__ = [  # noqa: RUF022
    # Models, and the drafter that shares the target's cache
    "EarlyExit",
    "View",
    "SelfDraft",
    "ExitHeads",
    # Policies
    "Confirm",
    "Calm",
    "Converged",
    "Ponder",
    # Writing your own
    "Policy",
    "Exit",
]
