"""Tells whether speculation pays, and which set-up is fastest. See docs/benchmarking.md."""

from specdec.analysis import theory
from specdec.analysis.benchmarking import Contestant, benchmark
from specdec.analysis.report import Report
from specdec.analysis.workload import Workload

__all__ = ["Contestant", "Report", "Workload", "benchmark", "theory"]
