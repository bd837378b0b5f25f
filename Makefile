PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo table2 test lint gpu

demo: .venv/.run
	$(BIN)/python -m experiments.demo

table2: .venv/.run
	@$(BIN)/python -m experiments.table2 $(if $(DATA),--data $(DATA)) $(if $(SHOTS),--shots $(SHOTS)) $(FLAGS)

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
