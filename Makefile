PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint gpu

demo: .venv/.run
	$(BIN)/python train.py --data demo --model siglip2 --preset quick --episodes 1

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

gpu: .venv/.dev
	timeout 470 $(BIN)/python -m experiments.bench gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: requirements.txt | $(BIN)/pip
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/.dev: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@
