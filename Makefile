PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet

.PHONY: demo test lint bench llama constraints

demo: .venv/.server
	$(BIN)/cachewatch demo $(ARGS)

test: .venv/.dev .venv-frameworks/.done tests/node/node_modules
	$(BIN)/pytest --numprocesses=auto --dist=worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

# A real prefix cache for the example and its tests. Needs micromamba, or llama-server on PATH.
llama: .tools/llama/bin/llama-server .tools/model.gguf

# Pins the latest releases that have wheels, so that an install compiles nothing.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --group model --quiet \
		--universal --upgrade --only-binary :all: --no-header --no-annotate \
		--output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --python .venv --constraint constraints.txt --editable ".[server]"
	$(BIN)/python -m compileall -q collector ingest analysis alerts dashboard app
	touch $@

.venv/.dev: .venv/.server
	$(INSTALL) --python .venv --constraint constraints.txt --editable ".[chdb]" --group dev
	touch $@

# The frameworks pin versions of their own, so they stand beside the hook alone, as in an app.
.venv-frameworks/.done: pyproject.toml tests/frameworks/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable . --requirement tests/frameworks/requirements.txt
	touch $@

# The Node exporter's test skips where there is no npm.
tests/node/node_modules: tests/node/package.json
	if command -v npm >/dev/null; then npm install --prefix tests/node \
		--engine-strict --no-package-lock --no-audit --no-fund --ignore-scripts --silent; fi

.tools/llama/bin/llama-server:
	mkdir -p $(@D)
	if command -v llama-server >/dev/null; then ln -s "$$(command -v llama-server)" $@; else \
		rm -r .tools/llama && micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama \
		--channel conda-forge "llama.cpp=*=cpu*"; fi

.tools/model.gguf: | .venv/.server
	$(INSTALL) --python .venv --constraint constraints.txt --group model
	mkdir -p $(@D)
	$(BIN)/python examples/make_model.py $@.part
	mv $@.part $@
