# Each target sets up the environment that it needs, in .venv.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: serve test lint wheel-check bench soak

serve: .venv/has-package
	exec $(BIN)/reservoir serve --db events.db $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/has-dev
	$(BIN)/python -m tests.installed $(ARGS)

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/has-package
	$(BIN)/python -m benchmarks.soak $(ARGS)

.venv/has-package: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --editable '.[nats,s3]'
	touch $@

.venv/has-%: .venv/has-package
	$(INSTALL) --group $*
	touch $@
