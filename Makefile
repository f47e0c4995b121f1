PYTHON ?= python3
BIN := .venv/bin
# Most of what is installed is never imported, so Python compiles the rest on first use, and keeps it.
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
NATIVE := CMakeLists.txt setup.py $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: install demo test lint bench browser

install: .venv/installed

demo: install
	$(BIN)/faithsum info
	$(BIN)/faithsum summarize examples/article.txt

# Threads that wait must sleep, or two test processes would spin on each other's cores.
# Reordered by their number of tests, the slowest files would come last.
test: lint browser
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -p no:benchmark

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page's tests drive a real browser.
browser:
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
		($(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends chromium)

# docs/benchmarks.md lists the options, as in: make bench ARGS='--data articles.jsonl -k summaries'
bench: .venv/bench-tools
	$(BIN)/pytest benchmarks/speed --benchmark-quiet $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/test-tools: pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP) --editable '.[test]'
	touch $@ .venv/installed

.venv/bench-tools: pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP) --editable '.[test,bench]'
	touch $@ .venv/test-tools .venv/installed
