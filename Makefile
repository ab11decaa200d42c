# Each target makes the virtual environment that it needs. Only Python 3.11+ and make must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := ir runtime codegen compiler
DEMO := examples/demo.sf

.PHONY: demo test test-long lint benchmark clean

demo: $(VENV)/installed
	$(BIN)/sketchfuse explain $(DEMO)
	$(BIN)/sketchfuse compile $(DEMO) -o build/demo
	$(BIN)/sketchfuse run build/demo
	$(BIN)/sketchfuse verify $(DEMO)
	$(BIN)/sketchfuse ablate $(DEMO) --variant '--fusion none'

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --dist worksteal -m 'not long' $(PYTEST_FLAGS)
	@echo 'The longest tests were left out. `make test-long` runs them.'

test-long: $(VENV)/installed-test
	$(BIN)/pytest -n auto --dist worksteal -m long $(PYTEST_FLAGS)

# mypy and import-linter need the namespace as a real folder.
lint: $(VENV)/installed-lint
	mkdir -p build/links/sketchfuse
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/links/sketchfuse/$$package; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/links $(BIN)/mypy -p sketchfuse
	PYTHONPATH=build/links $(BIN)/lint-imports --no-cache

benchmark: $(VENV)/installed-benchmark
	$(BIN)/python -m benchmarks.compare $(BENCHMARK_FLAGS)

clean:
	rm -rf build dist $(VENV)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
