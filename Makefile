# The system's Python comes first: tests that run as other users need one that those can read.
PYTHON ?= $(shell for p in /usr/bin/python3 python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import ensurepip, tomllib' 2>/dev/null && { echo $$p; break; }; done)
BIN := .venv/bin
# `auto` runs tests side by side; see CONTRIBUTING.md.
WORKERS ?= 0

.PHONY: test test-unit lint demo bench vm-test lock

test: .venv/ready
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup -m "not alone"
	$(BIN)/pytest -m alone

test-unit: .venv/ready
	$(BIN)/pytest -q -m unit

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

demo: .venv/ready
	$(BIN)/python -m benchmarks.demo

bench: .venv/ready
	$(BIN)/python -m benchmarks

vm-test: .venv/ready
	vagrant/run-tests system

lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header \
		--no-annotate pyproject.toml -o requirements.lock

.venv/ready: pyproject.toml requirements.lock $(wildcard bin/*)
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later with venv is needed (Debian: apt install python3-venv)"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
