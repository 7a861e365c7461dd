BIN := .venv/bin
INPUTS := pyproject.toml requirements.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: quickstart install install-sglang install-trackers lint test test-full benchmark docs requirements

quickstart: install
	$(BIN)/megarl train conf/quickstart.yaml

install: .venv/.installed

install-sglang: .venv/.installed-sglang

install-trackers: .venv/.installed-trackers

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: install-sglang install-trackers lint
	$(PYTEST) -m "not full"

test-full: install-sglang install-trackers lint
	$(PYTEST)

benchmark: install
	$(BIN)/python tools/benchmark_step.py

docs: install
	$(BIN)/python tools/write_reference.py

requirements:
	"$$(tools/install.sh --tools | head -n 1)" pip compile pyproject.toml --all-extras --python-version 3.12 \
		--no-header --no-annotate --quiet --output-file requirements.txt

.venv/.installed: $(INPUTS)
	tools/install.sh
	@touch $@

.venv/.installed-%: $(INPUTS)
	tools/install.sh $*
	@touch $@
