PYTHON ?= python3
BIN := .venv/bin
MARKS := not slow
# Most of what is installed is never imported, so Python compiles the rest on first use, and keeps it.
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
NATIVE := CMakeLists.txt setup.py $(wildcard csrc/*.* csrc/*/*.*)
# Installing packages, compiling and fetching each leave cores idle, so they run side by side. Recipes that reach ninja empty
# MAKEFLAGS, or it would look there for make's job slots.
TOGETHER := --no-print-directory --jobs 4
# Prints what pyproject.toml requires, with the extras named after it. pip cannot install these without the project.
REQUIREMENTS := $(BIN)/python -c 'import sys, tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*sum((project["optional-dependencies"][extra] for extra in sys.argv[1:]), project["dependencies"]), sep="\n")'

.PHONY: install demo serve test test-all pytest lint bench programs test-model

install:
	@$(MAKE) $(TOGETHER) .venv/built .venv/packages

demo: install
	$(BIN)/faithsum info
	$(BIN)/faithsum summarize examples/article.txt

# docs/server.md lists the options, as in: make serve ARGS='--port 8080 --quantize int8'
serve:
	@$(MAKE) $(TOGETHER) .venv/built .venv/serve-packages
	$(BIN)/faithsum serve $(ARGS)

test:
	@$(MAKE) $(TOGETHER) lint test-model pytest

test-all:
	@$(MAKE) --no-print-directory test MARKS=

# Each process has one thread, except in the kernels' tests. Threads that wait must sleep, or they would spin on the other's core.
# Reordered by their number of tests, the slowest files would come last.
pytest: .venv/built .venv/test-packages programs
	MAKEFLAGS= OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -m "$(MARKS)" \
		--numprocesses 2 --dist loadfile --no-loadscope-reorder -p no:benchmark

lint: .venv/test-packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests would fetch it themselves, but with a core waiting.
test-model: .venv/test-packages
	@$(BIN)/python -c 'import huggingface_hub as hub; hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")'

# The pages' tests drive a real browser, and the server's examples call curl.
programs:
	@(command -v chromium || command -v chromium-browser || command -v google-chrome) && command -v curl || \
		($(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends chromium curl)

# docs/benchmarks.md lists the options, as in: make bench ARGS='--data articles.jsonl -k summaries'
bench:
	@$(MAKE) $(TOGETHER) .venv/built .venv/bench-packages
	$(BIN)/pytest benchmarks/speed --benchmark-quiet $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# pip builds in an environment of its own, so this does not depend on the packages.
.venv/built: pyproject.toml $(NATIVE) | $(BIN)/pip
	MAKEFLAGS= $(PIP) --no-deps --editable .
	touch $@

.venv/packages: pyproject.toml constraints.txt | $(BIN)/pip
	@$(REQUIREMENTS) > $@.txt
	$(PIP) --requirement $@.txt
	touch $@

.venv/serve-packages: pyproject.toml constraints.txt | $(BIN)/pip
	@$(REQUIREMENTS) serve > $@.txt
	$(PIP) --requirement $@.txt
	touch $@ .venv/packages

.venv/test-packages: pyproject.toml constraints.txt | $(BIN)/pip
	@$(REQUIREMENTS) serve test > $@.txt
	$(PIP) --requirement $@.txt
	touch $@ .venv/serve-packages .venv/packages

.venv/bench-packages: pyproject.toml constraints.txt | $(BIN)/pip
	@$(REQUIREMENTS) serve test bench > $@.txt
	$(PIP) --requirement $@.txt
	touch $@ .venv/test-packages .venv/serve-packages .venv/packages
