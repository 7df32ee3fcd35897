# Each target sets up the environment that it needs, most of them in .venv.

PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Many images set this. Each of the hundreds of processes in the tests would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-lowest test-newest compat lint wheel-check bench soak

serve: .venv/has-package
	exec $(BIN)/reservoir serve --db events.db $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal --ignore tests/compat $(ARGS)

compat: .venv/has-dev
	$(BIN)/pytest tests/compat $(ARGS)

# These two have an environment each, made anew so that it has what the index offers today.
# The tools go in afterwards: they have no minimums, and leave installed versions alone.
test-lowest: ON = $(PYTHON)
test-lowest: RESOLUTION = lowest-direct
test-newest: ON = $(NEWEST_PYTHON)
test-newest: RESOLUTION = highest
test-lowest test-newest: test-%: .venv/has-versions
	$(BIN)/uv venv --quiet --clear --seed --python $(ON) .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* --resolution $(RESOLUTION) --editable '.[mcp,nats,s3]'
	$(BIN)/uv pip install --quiet --python .venv-$* --group dev
	.venv-$*/bin/pytest --numprocesses 3 --dist worksteal $(ARGS)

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
	$(INSTALL) --editable '.[mcp,nats,s3]'
	touch $@

.venv/has-%: .venv/has-package
	$(INSTALL) --group $*
	touch $@
