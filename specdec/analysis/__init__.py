"""Tells whether speculation pays, and which set-up is fastest. See docs/benchmarking.md."""

from specdec.analysis import theory
from specdec.analysis.benchmarking import Contestant, benchmark
from specdec.analysis.estimation import Estimate, estimate
from specdec.analysis.report import Report
from specdec.analysis.search import Space
from specdec.analysis.tuning import Tuning, tune
from specdec.analysis.workload import Workload
from specdec.setups import Setup

__all__ = [
    "Contestant",
    "Estimate",
    "Report",
    "Setup",
    "Space",
    "Tuning",
    "Workload",
    "benchmark",
    "estimate",
    "theory",
    "tune",
]
