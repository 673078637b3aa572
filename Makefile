PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-long test-gpu test-hosts lint sweep bench notebooks docs

# ARGS goes to the program: make demo ARGS="--model openai-community/gpt2 --text notes.txt"
demo: $(READY)
	$(BIN)/python examples/finetune_gpt2.py $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadgroup $(ARGS)

# The cases that `make test` has no time for: more models, exhaustive searches for plans, and slow examples.
test-long: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadgroup -m long $(ARGS)

# On a machine with a GPU. It installs nothing: PYTHON must have torch, optree and pytest.
test-gpu:
	HP_TEST_DEVICE=cuda $(PYTHON) -m pytest -q --durations 10 --confcutdir tests/gpu tests/gpu $(ARGS)

# Two hosts, as network namespaces of this machine. It needs Linux, `ip` and root.
test-hosts: $(READY)
	$(BIN)/pytest -q tests/hosts/across_hosts.py $(ARGS)

# Every op in torch's OpInfo database, and then, unless ARGS is given, many drawn programs. `make test` runs a slice.
sweep: $(READY)
	$(BIN)/python -m tests.ops.sweep $(ARGS)
	$(if $(ARGS),,HP_EXAMPLES=600 $(BIN)/pytest -q tests/test_programs.py)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(READY)
	$(BIN)/python docs/list_rules.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Jupyter shows stored pictures only in notebooks that it trusts.
notebooks: $(READY)
	$(BIN)/pip install -q jupyterlab==4.7.0
	$(BIN)/jupyter trust notebooks/*.ipynb
	$(BIN)/jupyter lab notebooks $(ARGS)

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt
	$(BIN)/pip install --no-deps -e .
	touch $@
