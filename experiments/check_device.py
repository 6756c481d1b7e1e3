"""Checks and times specdec on this machine's GPU or TPU, and writes a table to send or publish.

    make check-device

It runs from the checkout, on random weights, and downloads and installs nothing. Each part is a
process of its own, so a crash or a time-out loses only the rows that this part has yet to write.
"""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from absl import app, flags, logging
from device_checks.report import OUT_OF_TIME, Report

CHECKOUT = Path(__file__).resolve().parents[1]


class Part(NamedTuple):
    """The function of this name in a module of device_checks/, and its share of the time."""

    module: str
    share: int
    xla_flags: str = ""
    platforms: str = os.getenv("JAX_PLATFORMS", "")


# The most important come first. `device` chooses the shapes, so it always runs.
PARTS = {
    "device": Part("speed", 2),
    "kernels": Part("kernels", 3, "--xla_gpu_autotune_level=0"),
    "decoding": Part("speed", 10),
    "mixture": Part("workloads", 4),
    "engine": Part("workloads", 5),
    # Autotuning the products of two layers would take longer than all else that this part does.
    "exactness": Part("exactness", 6, "--xla_gpu_autotune_level=0"),
    "passes": Part("speed", 6),
    "recurrent": Part("workloads", 4),
    "transformers": Part("pytorch", 4, platforms="cpu"),
    "quantized": Part("trials", 5),
    "attention": Part("trials", 5),
    "graphs": Part("speed", 4, "--xla_gpu_enable_command_buffer=+WHILE"),
    "sizes": Part("trials", 4),
}

QUICK = flags.DEFINE_bool("quick", False, "Use tiny sizes, only to check that the code runs.")
CHOSEN = flags.DEFINE_list("parts", list(PARTS), "The measurements to run.")
OUT = flags.DEFINE_string("out", None, "The folder of the tables. Default: results/check_device.")
MINUTES = flags.DEFINE_float("minutes", 7.5, "The time for all parts together.", 0.01)
TARGET = flags.DEFINE_string("target", None, "A shape, such as llama-3-1b. Default: by memory.")
MESH = flags.DEFINE_string("mesh", None, "Such as model=4. By default, one device.")
ACCEPTANCE = flags.DEFINE_float("acceptance", 0.8, "The acceptance rate to set.", 0, 1)
flags.register_validator(
    CHOSEN, lambda chosen: set(chosen) <= set(PARTS), f"Choose from {', '.join(PARTS)}."
)

_CHILD = "SPECDEC_CHECK"  # Tells a process its part and its report.


def run_here(name: str, report: Report) -> None:
    sys.path.insert(0, str(CHECKOUT))
    import specdec

    logging.set_verbosity(logging.WARNING)
    specdec.cache_compilations()  # The parts share programs and autotuning results through it.
    module = importlib.import_module(f"device_checks.{PARTS[name].module}")
    try:
        getattr(module, name)(report)
    except specdec.SpecdecError as error:
        sys.exit(str(error))


def run_apart(name: str, report: Report, seconds: float) -> None:
    environment = os.environ | {
        _CHILD: f"{name}:{report.path}",
        "XLA_FLAGS": f"{os.getenv('XLA_FLAGS', '')} {PARTS[name].xla_flags}".strip(),
        "JAX_PLATFORMS": PARTS[name].platforms,
    }
    with report.log.open("a") as errors:
        print(f"## {name}, from {time.strftime('%X')}", file=errors, flush=True)
        command = [sys.executable, *sys.argv]
        try:
            done = subprocess.run(command, stderr=errors, env=environment, timeout=seconds)
        except subprocess.TimeoutExpired:
            advice = f"Compiled programs are kept, so run again with --parts={name}."
            report.add(f"The rest of `{name}`", OUT_OF_TIME, f"After {seconds:.0f} s. {advice}")
            return
    if done.returncode:
        last = report.log.read_text("utf-8", "replace").strip().splitlines()[-1]
        report.fail(f"The rest of `{name}`", f"It ended with status {done.returncode}. {last}")


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    if _CHILD in os.environ:
        name, path = os.environ[_CHILD].split(":", 1)
        run_here(name, Report(Path(path)))
        return
    began = time.monotonic()
    folder = Path(OUT.value or f"results/{'quick/' * QUICK.value}check_device").expanduser()
    settings = {"quick": QUICK.value, "target": TARGET.value, "acceptance": ACCEPTANCE.value}
    settings["mesh"] = MESH.value
    try:
        report = Report.begin(folder, settings)
    except OSError as error:
        sys.exit(f"Cannot write the table in {folder}: {error}. Choose another folder with --out.")
    names = [name for name in PARTS if name == "device" or name in CHOSEN.value]
    for index, name in enumerate(names):
        left = 60 * MINUTES.value - (time.monotonic() - began)
        later = sum(PARTS[each].share for each in names[index + 1 :])
        # A slow part may take half of the later ones' time, and a quick one leaves them its own.
        run_apart(name, report, max(left * (1 - later / (later + PARTS[name].share) / 2), 0))
        if name == "device" and report.failures:
            break
        if name == "kernels" and report.failures:
            os.environ["SPECDEC_PALLAS"] = "off"
            advice = "Set SPECDEC_PALLAS=off for your own programs too."
            report.add("The later parts", "Without the kernels", advice, kernels=None)
    print(f"\nThe table is in {report.table}. This took {time.monotonic() - began:.0f} s.")
    if report.failures:
        sys.exit(f"{report.failures} of its rows failed or ran out of time. See {report.log}.")


if __name__ == "__main__":
    try:
        app.run(main)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The table holds the rows so far.")
