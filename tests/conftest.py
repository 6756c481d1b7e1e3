"""Settings for the whole suite, and the tiny models that most tests share."""

import gc
import os

from tests.compiler import compiler_flags

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["SPECDEC_KEEP"] = "none"  # Commands that tests start must not fill the user's cache.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers already use every core.
os.environ["XLA_FLAGS"] = f"{compiler_flags()} {os.getenv('XLA_FLAGS', '')}"

import jax
import pytest

from specdec.models import TransformerConfig, random_transformer


def pytest_configure(config):
    # Tracing makes many objects, and each full collection visits all of JAX and PyTorch.
    gc.set_threshold(20_000, 20, 20)
    # Compilation takes most of the suite's time. Workers share it, and so do later runs.
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def target():
    return random_transformer(TransformerConfig(vocab_size=32, max_context=64))


@pytest.fixture(scope="session")
def draft():
    """The target's weights in int4: mostly right, sometimes wrong."""
    return random_transformer(TransformerConfig(vocab_size=32, max_context=64), quantize="int4")
