PYTHON ?= python3
STACK ?= main
VENV := $(if $(filter main,$(STACK)),.venv,.venv-$(STACK))
TESTS ?= tests
ARM_TESTS ?= tests/runtime tests/annotation/conversion tests/annotation/planning tests/hub/test_programs.py tests/hub/test_half_attention.py tests/test_hard_cases.py
OLDEST_TESTS ?= tests/test_oldest_runtime.py tests/runtime/test_releases.py
PROCESSORS ?= cortex-a53 cortex-a72 cortex-a76 max,sme=off
PYTEST := $(VENV)/bin/python -m pytest -n logical --maxprocesses 4 --dist worksteal
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-slow test-trained test-arm test-oldest test-react-native arm-tools lint benchmark architectures

demo: $(VENV)/.has-demo
	$(VENV)/bin/python examples/resnet18.py

# The older stack does without the examples, whose tests then skip.
test test-slow: $(VENV)/.has-test $(if $(filter main,$(STACK)),$(VENV)/.has-examples)
	$(PYTEST) -m "$(if $(filter test,$@),not slow and not trained,slow)" $(TESTS)

test-trained: $(VENV)/.has-test $(VENV)/.has-examples
	$(PYTEST) tests/trained

# Each program of these tests also runs on each processor, under qemu.
test-arm: $(VENV)/.has-test arm-tools
	$(PYTEST) $(addprefix --arm=,$(PROCESSORS)) $(ARM_TESTS)

# Each program of these tests also runs on the wheel of ExecuTorch 1.4.1, which react-native-executorch is built on.
test-oldest: $(VENV)/.has-test $(VENV)/.has-examples $(VENV)/oldest
	$(PYTEST) --oldest=$(VENV)/oldest $(OLDEST_TESTS)

# Only its runtime and its runners are used, and those load beside the main stack's torch.
$(VENV)/oldest: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --no-deps --target $@ executorch==1.4.1

# The manual's TypeScript, and the chat session on our files, against react-native-executorch from npm.
test-react-native: $(VENV)/.has-test $(VENV)/.has-examples tests/react_native/node_modules/.package-lock.json
	$(VENV)/bin/python -m pytest tests/react_native

tests/react_native/node_modules/.package-lock.json: tests/react_native/package-lock.json
	@command -v npm >/dev/null || { $(SUDO) apt-get update && $(SUDO) apt-get install --yes nodejs npm; }
	cd tests/react_native && npm ci --no-audit --no-fund

arm-tools:
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || \
		{ $(SUDO) apt-get update && $(SUDO) apt-get install --yes qemu-user g++-aarch64-linux-gnu; }

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: $(VENV)/.has-benchmark arm-tools
	$(VENV)/bin/python -m benchmarks "$(DATA)"
	$(VENV)/bin/python -m benchmarks.generation "$(DATA)"
	$(VENV)/bin/python -m benchmarks.language "$(DATA)"
	$(VENV)/bin/python -m benchmarks.speech "$(DATA)"
	$(VENV)/bin/python -m benchmarks.pictures "$(DATA)"
	$(VENV)/bin/python -m benchmarks.embedder "$(DATA)"
	$(VENV)/bin/python -m benchmarks.memory

architectures: $(VENV)/.has-benchmark arm-tools
	$(VENV)/bin/python -m benchmarks.architectures --jobs 2

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a job installs only what it needs, and only once.
$(VENV)/.has-%: pyproject.toml constraints/$(STACK).txt | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --constraint constraints/$(STACK).txt --editable ".[$*]"
	touch $@
