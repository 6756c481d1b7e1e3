# Every target sets up its own environment in $(VENV).
PYTHON ?= python3
GPU_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard specdec/ops/cpu/*.cc specdec/ops/cpu/*.h)

.PHONY: demo install test test-slow test-optimized test-core test-install test-manual test-notebooks test-colab test-devices test-tunix check-device compile-for-gpu compile-for-tpu docs lint format clean

demo: $(VENV)/.installed
	$(BIN)/specdec demo $(FLAGS)

# All that the checks below need, in one build. Otherwise each installs its own extra.
install: $(VENV)/.installed-all

# tests/compiler.py has XLA skip the optimization of machine code, except in test-optimized.
test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" --ignore=tests/manual $(FLAGS)

# What does not fit into the 8 minutes of `make test`, such as every drafter on an XLA transformer.
test-slow: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow --ignore=tests/manual $(FLAGS)

# The tests that turn on XLA's rounding or on its copies, compiled as for users.
test-optimized: $(VENV)/.installed-test-core
	SPECDEC_TEST_OPTIMIZED=1 $(BIN)/python -m pytest -n 2 -m optimized tests/decoding tests/drafters $(FLAGS)

# The tests that need neither PyTorch nor a download.
test-core: $(VENV)/.installed-test-core
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not hub and not slow" \
		tests/ops tests/decoding tests/drafters $(FLAGS)

# Every drafter and family on eight fake devices, several hosts, and export for accelerators.
test-devices: $(VENV)/.installed-test
	JAX_NUM_CPU_DEVICES=8 $(BIN)/python -m pytest -n 2 tests/devices $(FLAGS)

# Tiny models under Tunix's trainer. Its older transformers lies on top of $(VENV)'s packages.
test-tunix: $(VENV)-tunix/.installed
	JAX_NUM_CPU_DEVICES=2 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(VENV)-tunix/bin/python -m pytest tests/integrations $(FLAGS)

# On a GPU or TPU. It installs nothing, so PYTHON must have a JAX that sees the device.
check-device:
	$(PYTHON) experiments/check_device.py $(FLAGS)

# Linux only. The GPU compiler needs Python 3.12 or newer, so it has an environment of its own.
compile-for-gpu: $(VENV)-gpu/.installed
	PYTHONPATH=. $(VENV)-gpu/bin/python experiments/compile_for_gpu.py $(FLAGS)

# Linux only. libtpu looks for a cloud metadata server, so it lies apart and gets no network.
compile-for-tpu: $(VENV)/.installed-libtpu
	unshare --map-root-user --net $(BIN)/python experiments/compile_for_tpu.py \
		--libtpu=$(VENV)-tpu/libtpu/libtpu.so $(FLAGS)

# Installs from a wheel built from the sdist, and from a git URL, and runs each outside the checkout.
test-install: $(VENV)/.installed-test
	$(BIN)/python -m pytest tests/installing.py $(FLAGS)

# The code in the docs, and the experiments' quick modes.
test-manual: $(VENV)/.installed-test
	JAX_NUM_CPU_DEVICES=8 $(BIN)/python -m pytest -n 2 tests/manual $(FLAGS)

# Every notebook at its quick settings, in a real kernel, and their install cell.
test-notebooks: $(VENV)/.installed-test-notebooks
	$(BIN)/python -m pytest -n 2 tests/notebooks.py $(FLAGS)

# The notebooks' install cell among Colab's versions. It needs python3.13 on the path.
test-colab: $(VENV)/.installed-test-core
	$(BIN)/python -m pytest tests/colab.py $(FLAGS)

# The manual and the API reference, in site/. A broken link or a page outside the nav fails it.
docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict $(FLAGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.installed-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/python docs/list_flags.py > docs/flags.md

clean:
	rm -rf $(VENV) $(VENV)-gpu $(VENV)-tpu $(VENV)-tunix build dist site *.egg-info .pytest_cache .mypy_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "specdec needs Python 3.11 or newer: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)-gpu/.installed: experiments/gpu-compiler.txt
	$(GPU_PYTHON) -m venv $(VENV)-gpu
	$(VENV)-gpu/bin/python -m pip install --no-compile -r $<
	@touch $@

# Tunix needs a safetensors that transformers 5.13 refuses. The limit spares pip finding that out.
$(VENV)-tunix/.installed: $(VENV)/.installed-test-core
	$(BIN)/python -m venv $(VENV)-tunix
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(VENV)-tunix/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	$(VENV)-tunix/bin/python -m pip install "specdec[tunix]" "transformers<5.13"
	@touch $@

$(VENV)/.installed-libtpu: $(VENV)/.installed
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)-tpu "$$($(BIN)/python -c \
		'from importlib.metadata import requires; print(next(r.split(";")[0] for r in requires("jax") if r.startswith("libtpu")))')"
	@touch $@

$(VENV)/.installed-all: $(SOURCES) | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[test,test-notebooks,lint,docs]"
	@touch $@ $(VENV)/.installed $(addprefix $(VENV)/.installed-,test test-core test-notebooks lint docs)

$(VENV)/.installed-%: $(SOURCES) | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@ $(VENV)/.installed
