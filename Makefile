PYTHON ?= python3
STACK ?= main
VENV := $(if $(filter main,$(STACK)),.venv,.venv-$(STACK))
TESTS ?= tests

.PHONY: demo test lint benchmark architectures

demo: $(VENV)/.has-demo
	$(VENV)/bin/python examples/resnet18.py

# The older stack does without the examples, whose tests then skip.
test: $(VENV)/.has-test $(if $(filter main,$(STACK)),$(VENV)/.has-examples)
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(TESTS)

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: $(VENV)/.has-benchmark
	$(VENV)/bin/python -m benchmarks "$(DATA)"

architectures: $(VENV)/.has-benchmark
	$(VENV)/bin/python -m benchmarks.architectures

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a job installs only what it needs, and only once.
$(VENV)/.has-%: pyproject.toml constraints/$(STACK).txt | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --constraint constraints/$(STACK).txt --editable ".[$*]"
	touch $@
