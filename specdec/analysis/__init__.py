"""Tells whether speculation pays, and which set-up is fastest. See docs/benchmarking.md."""

from specdec.analysis import theory
from specdec.analysis.bench.benchmarking import Contestant, benchmark
from specdec.analysis.bench.folder import save_report
from specdec.analysis.bench.report import Report, Sweep
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner.estimation import Estimate, estimate
from specdec.analysis.tuner.search import Space
from specdec.analysis.tuner.tuning import Tuning, tune
from specdec.methods.setups import Setup

__all__ = [
    "Contestant",
    "Estimate",
    "Report",
    "Setup",
    "Space",
    "Sweep",
    "Tuning",
    "Workload",
    "benchmark",
    "estimate",
    "save_report",
    "theory",
    "tune",
]
