"""XLA's flags for the tests. The models are tiny, so compiling takes far longer than running."""

import importlib.metadata
import os


def compiler_flags() -> str:
    # The workers already use every core, and compiling in one piece is less work in all.
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if not os.getenv("SPECDEC_TEST_OPTIMIZED"):
        flags += ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
        # The older code generator takes half the time. An XLA that lacks a flag refuses to start.
        if importlib.metadata.version("jaxlib").startswith("0.10."):
            flags += ["--xla_cpu_use_fusion_emitters=false"]
    return " ".join(flags)
