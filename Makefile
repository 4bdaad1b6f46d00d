PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Two workers share two cores, so torch's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile
TORCH := $(shell grep '^torch==' constraints.txt)
EXTENSION := editors/vscode
NPM := npm --prefix $(EXTENSION) --silent
CONDA_EXTRAS := $(if $(shell command -v micromamba),.venv-extras/has-conda)

export BENTOML_DO_NOT_TRACK := true

.PHONY: setup serve install extension test extras test-full test-arm lint format bench soak constraints

setup: .venv/has-dev

serve: .venv/ready
	@$(BIN)/tabstop serve $(MODEL) $(ARGS)

install: .venv/ready
	mkdir -p ~/.local/bin
	ln -sf "$(CURDIR)/$(BIN)/tabstop" ~/.local/bin/tabstop

extension: dist/tabstop.vsix

test: setup
	$(PYTEST) -m "not full" $(ARGS)

# The files keep conftest.py's order, in which those that share a server follow each other.
test-full: setup extras extension $(if $(TEST_LLAMA_CPP),.venv/has-bench)
	$(PYTEST) --no-loadscope-reorder $(ARGS)

# Without micromamba it installs the rest. A test that lacks its program fails, and names it.
extras: .venv-extras/has-python .venv-extras/has-npm $(CONDA_EXTRAS)
	@echo "The full tests also need micromamba, and these packages, by Debian's names:" $$(cat tests/system-packages.txt)

test-arm: setup .venv-extras/arm/ready
	tests/on-arm

lint: setup $(EXTENSION)/node_modules/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(NPM) run lint

format: setup $(EXTENSION)/node_modules/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(NPM) run format

bench: setup .venv/has-peer $(CONDA_EXTRAS)
	$(BIN)/python -m benchmarks $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Pins what is installed now. Run it after an upgrade has passed `make test-full`.
constraints:
	{ echo "# The versions that tabstop is tested with. Written by \`make constraints\`."; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

# On Linux, PyPI's torch brings 5 GB of CUDA libraries. Without a GPU, look for the CPU build first.
.venv/has-torch:
	@$(PYTHON) -c 'import sys; sys.exit("tabstop needs Python 3.11 or later." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
	  echo "Installing torch for the CPU"; \
	  $(PIP) --no-deps $(TORCH)+cpu 2>/dev/null || \
	  $(PIP) --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu $(TORCH) || true; \
	fi
	@touch $@

.venv-extras/has-python: tests/extras.txt .venv/has-dev
.venv-extras/has-python .venv-extras/has-npm .venv-extras/has-conda: .venv-extras/has-%: tests/install-extras
	tests/install-extras $*
	@touch $@

.venv-extras/arm/ready: tests/install-arm .venv/has-dev
	tests/install-arm
	@touch $@

$(EXTENSION)/node_modules/ready: $(EXTENSION)/package-lock.json
	npm --prefix $(EXTENSION) ci --loglevel error
	@touch $@

# The extension carries tabstop's wheel, which it offers to install. A stale build/lib would put deleted files in that.
dist/tabstop.vsix: $(EXTENSION)/node_modules/ready $(wildcard $(EXTENSION)/*.* $(EXTENSION)/src/*) \
  $(shell find configs llms -type f -not -name '*.pyc') service.py pyproject.toml constraints.txt
	rm -rf $(EXTENSION)/dist build/lib
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(EXTENSION)/dist .
	cp constraints.txt LICENSE $(EXTENSION)/dist
	mkdir -p dist
	$(NPM) run package -- --out "$(CURDIR)/$@"

# llama.cpp, built for this processor: its wheel stops at AVX2.
.venv/has-peer: .venv/has-torch constraints.txt
	CMAKE_ARGS="-DLLAMA_BUILD_BORINGSSL=OFF -DLLAMA_LLGUIDANCE=OFF -DLLAMA_USE_PREBUILT_UI=OFF" \
	  $(PIP) --force-reinstall --no-deps --no-binary xllamacpp xllamacpp
	@touch $@

# Only what serving needs.
.venv/ready: .venv/has-torch pyproject.toml constraints.txt
	@echo "Installing tabstop"
	@$(PIP) --editable .
	@touch $@

.venv/has-%: .venv/has-torch pyproject.toml constraints.txt
	$(PIP) --editable ".[$*]"
	@touch $@ .venv/ready
