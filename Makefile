PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow test-all lint docs check-install check-lowest setup setup-dev lock

serve: setup
	$(BIN)/gpt2run serve $(ARGS)

test: setup-dev
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist loadfile $(ARGS)

test-slow: setup-dev
	$(BIN)/pytest -m 'slow and not alone' --numprocesses 2 --dist loadfile $(ARGS)
	$(BIN)/pytest -m alone $(ARGS)

test-all: test test-slow

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup-dev
	$(BIN)/python -m tests.support.generated_pages

check-install: setup-dev
	$(BIN)/pytest tests/check_install.py -k 'not lowest'

# Installs every dependency at the lower bound that pyproject.toml declares, and serves.
check-lowest: setup-dev
	$(BIN)/pytest tests/check_install.py -k lowest

setup: .venv/installed
setup-dev: .venv/installed-dev

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or \
	  sys.exit("gpt2run needs Python 3.11 to 3.14. Name one: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

# Pins what pyproject.toml asks for, on every platform and Python. ARGS=--upgrade moves the pins.
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
  --overrides deploy/overrides.txt --custom-compile-command 'make lock' $(ARGS)
lock:
	echo '-e .' | $(COMPILE) - -o requirements.txt
	grep -v '^-e' requirements.txt | $(COMPILE) pyproject.toml --extra dev -c - -o requirements-dev.txt

include $(wildcard */*.mk)
