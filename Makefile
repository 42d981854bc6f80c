# Each target sets up what it needs in .venv. Give PYTHON=... to choose the interpreter.
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test lint bench package clean

report: $(READY)
	$(BIN)/pplkit exercises -o reports

test: $(READY)
	$(BIN)/pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

package: $(READY)
	sh .ci/package

clean:
	rm -rf .venv build dist *.egg-info reports/*.html

$(READY): pyproject.toml constraints.txt
	@test -x $(BIN)/python || { python="$$(PYTHON='$(PYTHON)' sh .ci/find-python)" && "$$python" -m venv .venv; }
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q pplkit models  # as pip does for any other install
	@touch $@
