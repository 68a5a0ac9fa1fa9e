# Each target sets up .venv first. Pass options as in: make talk ARGS="--type"
PYTHON ?= python3
BIN := .venv/bin
PIP := CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(BIN)/python -m pip install --disable-pip-version-check

.PHONY: talk demo test lint bench-delay portaudio test-packages

talk: portaudio .venv/installed
	@$(BIN)/backchat talk $(ARGS)

demo: .venv/installed
	@$(BIN)/backchat demo $(ARGS)

test: test-packages .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32
	$(BIN)/mypy --platform darwin
	$(BIN)/lint-imports

bench-delay: .venv/installed
	$(BIN)/python -m benchmarks.turn_delay $(ARGS)

portaudio:
	@scripts/system-packages libportaudio2

test-packages:
	@scripts/system-packages libportaudio2 libasound2-plugins pulseaudio pulseaudio-utils pocketsphinx-testdata

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "backchat needs Python 3.11 or later: pass PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/system-packages python3-venv
	@command -v c++ >/dev/null || scripts/system-packages build-essential
	@$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing. The first time, llama.cpp compiles for several minutes; docs/install.md has prebuilt wheels." >&2
	@$(PIP) --editable . >&2
	@touch $@

.venv/installed-dev: .venv/installed
	@$(PIP) --editable '.[dev]' >&2
	@touch $@
