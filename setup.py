"""Builds the native CPU kernels: a plain shared library, which ctypes loads into any Python.

`python setup.py build_ext --inplace` builds it in a checkout. If the build fails, the package still
installs, and runs on XLA alone. Everything else about the package is in pyproject.toml.
"""

import importlib.util
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("specdec/ops/cpu")
# With contraction on, the compiler could round one sum differently in two tile shapes.
FLAGS = "-std=c++17 -O3 -DNDEBUG -fPIC -pthread -ffp-contract=off -fno-math-errno"
X86_INSTRUCTION_SETS = {
    "avx2": "-DSPECDEC_AVX2 -mavx2 -mfma -mtune=haswell",
    "avx512": "-DSPECDEC_AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
}


def run_compiler(*arguments: str | Path) -> str:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS.split(), *map(str, arguments)]
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise CompileError(f"no C++ compiler: {error}") from error
    if result.returncode:
        raise CompileError(f"{shlex.join(command)}\n{result.stderr}")
    return result.stdout


def ffi_headers() -> Path:
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or not jaxlib.submodule_search_locations:
        raise CompileError("jaxlib, which has the FFI headers, is not installed")
    return Path(next(iter(jaxlib.submodule_search_locations)), "include")


class BuildKernels(build_ext):
    """Compiles isa.cc once for each instruction set, which setuptools alone cannot do."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        units = {
            "handlers": [SOURCES / "handlers.cc", "-O2", "-isystem", ffi_headers()],
            "recurrent": [SOURCES / "recurrent_handlers.cc", "-O2", "-isystem", ffi_headers()],
            "threads": [SOURCES / "threads.cc"],
            "portable": [SOURCES / "isa.cc"],
        }
        macros = run_compiler("-dM", "-E", "-x", "c++", os.devnull)
        if "__x86_64__" in macros:
            for name, flags in X86_INSTRUCTION_SETS.items():
                units[name] = [SOURCES / "isa.cc", *flags.split()]
            if "__clang__" not in macros:  # Or GCC spills the sums of the largest tiles.
                for name in X86_INSTRUCTION_SETS:
                    units[name].append("-fno-tree-coalesce-vars")
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)

        def compile_unit(name: str) -> Path:
            target = Path(self.build_temp, f"{name}.o")
            run_compiler("-c", *units[name], "-o", target)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            run_compiler("-shared", *pool.map(compile_unit, units), "-o", library)


class WheelForAnyPython(bdist_wheel):
    """The library does not use Python's ABI, so the wheel depends only on the platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "specdec.ops.cpu.libspecdec_kernels",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.cc")),
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
