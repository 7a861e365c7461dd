BIN := .venv/bin
INPUTS := pyproject.toml requirements.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: quickstart install install-sglang install-trackers install-quantize install-fla install-reasoning-gym \
	install-te lint test test-full test-te gpu-wheels benchmark docs requirements

quickstart: install
	$(BIN)/megarl train conf/quickstart.yaml

install: .venv/.installed

install-sglang: .venv/.installed-sglang

install-trackers: .venv/.installed-trackers

install-quantize: .venv/.installed-quantize

install-fla: .venv/.installed-fla

install-reasoning-gym: .venv/.installed-reasoning-gym

# In an environment of its own: a half-built Transformer Engine breaks Megatron's import.
install-te: .venv-te/.installed

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

test: install-sglang install-trackers install-quantize install-reasoning-gym lint
	$(PYTEST) -m "not full"

test-full: install-sglang install-trackers install-quantize install-reasoning-gym lint
	$(PYTEST)

test-te: install-te
	.venv-te/bin/python -m pytest tests/gpu/test_transformer_engine.py

# For tools/check_gpu.py on a machine without a network.
gpu-wheels:
	tools/gather_wheels.sh

benchmark: install-sglang
	$(BIN)/python tools/benchmark.py

docs: install
	$(BIN)/python tools/write_reference.py

requirements:
	"$$(tools/install.sh --tools | head -n 1)" pip compile pyproject.toml --all-extras --python-version 3.12 \
		--no-header --no-annotate --quiet --output-file requirements.txt

.venv/.installed: $(INPUTS)
	tools/install.sh
	@touch $@

.venv-te/.installed: $(INPUTS) tools/install_te.sh
	VENV=.venv-te tools/install.sh sglang,quantize,dev
	tools/install_te.sh .venv-te
	@touch $@

.venv/.installed-%: $(INPUTS)
	tools/install.sh $*
	@touch $@
