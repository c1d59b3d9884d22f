PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/has-tutorials
	$(BIN)/python tutorials/demo.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --dist loadfile

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

.venv/has-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[$*]"
	touch $@
