PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := CMakeLists.txt setup.py pyproject.toml $(wildcard hvd_dgc/native/*.h hvd_dgc/native/cpu/* cuda/*.cu*)

.PHONY: demo test lint setup

demo: setup
	$(BIN)/horovodrun -np 2 python examples/torch_mnist.py $(ARGS)

test: setup
	$(BIN)/pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/package
	$(BIN)/hvd-dgc install-horovod

.venv/requirements: requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement $<
	$(BIN)/pip install --no-deps timm  # a peer's optimizers, without torchvision
	touch $@

.venv/package: .venv/requirements $(NATIVE)
	$(BIN)/pip install --editable .
	touch $@
