"""Contract checks to run on your own plug-ins, and a toy model to run them with."""

from specdec.testing.drafters import check_drafter
from specdec.testing.models import check_model
from specdec.testing.taps import check_taps
from specdec.testing.toys import TableModel
from specdec.testing.verifiers import check_verifier

__all__ = ["TableModel", "check_drafter", "check_model", "check_taps", "check_verifier"]
