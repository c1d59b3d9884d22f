PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet

# What test-lowest and test-highest run. `EXTRA=test TESTS=` runs everything,
# but some of its tools hold scikit-learn back.
EXTRA ?= quick-test
TESTS ?= tests/test_end_to_end.py tests/test_format_1.py tests/test_stages.py tests/test_soap.py tests/test_arviz.py
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.13

.PHONY: demo test test-versions test-lowest test-highest lint docs

demo: .venv/has-tutorials
	$(BIN)/python tutorials/demo.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --dist loadfile

test-versions: test-lowest test-highest

# The library's own dependencies are held at their lower bounds, and the test tools fit around them.
test-lowest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) .venv-lowest
	$(BIN)/uv pip compile --quiet --python .venv-lowest --resolution lowest-direct --no-deps \
		--extra plot pyproject.toml --output-file .venv-lowest/bounds.txt
	$(INSTALL) --python .venv-lowest --constraints .venv-lowest/bounds.txt --editable ".[$(EXTRA)]"
	.venv-lowest/bin/pytest -q $(TESTS)

test-highest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-highest
	$(INSTALL) --python .venv-highest --editable ".[$(EXTRA)]"
	.venv-highest/bin/pytest -q $(TESTS)

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: .venv/has-docs
	$(BIN)/python scripts/build_docs.py

# Development uses one version of torch. pip installs it, so that its settings can choose a CPU build.
$(BIN)/uv:
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv torch==2.13.0

.venv/has-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv --editable ".[$*]"
	touch $@
