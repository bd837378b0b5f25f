PYTHON ?= python3
BIN = .venv/bin
DATA ?= eurosat
SHOTS ?= 5
OUT = runs/table2/$(DATA)-$(SHOTS)shot

.PHONY: demo table2 test lint gpu

demo: .venv/.run
	$(BIN)/python -m experiments.demo

table2: .venv/.run
	$(BIN)/python train.py --data $(DATA) --shots $(SHOTS) --method lora --out $(OUT)/lora $(FLAGS)
	$(BIN)/python train.py --data $(DATA) --shots $(SHOTS) --method vtt --out $(OUT)/vtt $(FLAGS)
	$(BIN)/python -m experiments.compare $(OUT)/lora $(OUT)/vtt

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
