VENV ?= .venv
BIN = $(VENV)/bin
TFX_VENV ?= .venv-tfx
INSTALL = $(BIN)/uv pip install --quiet --upgrade --python $(VENV)

# Without stored bytecode, every import of TensorFlow would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-core test-tfx quick lint docs tfx minio

demo: $(VENV)/core.installed
	$(BIN)/python -m tfreq.train --config configs/demo.gin --out runs/demo-$$(date +%Y%m%d-%H%M%S)

tfx: $(TFX_VENV)/installed

minio:
	@scripts/minio.sh

# Side by side, so that no core waits for a download or for the last long test.
test: lint minio
	$(MAKE) --jobs=2 test-core test-tfx

test-tfx: tfx
	$(TFX_VENV)/bin/python -m pytest -q tests/pipeline

test-core: $(VENV)/dev.installed minio
	@command -v java >/dev/null || { echo "Spark needs Java: apt-get install default-jre-headless"; exit 1; }
	@command -v cc >/dev/null || { echo "The tests need a C compiler: apt-get install gcc"; exit 1; }
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

quick: $(VENV)/dev.installed minio
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow and not gpu"

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/core.installed
	$(BIN)/python scripts/reference.py
	$(BIN)/python -m benchmarks.tables

$(VENV)/created: .python-version
	@scripts/venv.sh $$(cat .python-version) $(VENV)
	@touch $@

$(VENV)/core.installed: setup.py $(VENV)/created
	$(INSTALL) -e .
	@touch $@

$(VENV)/dev.installed: setup.py $(VENV)/created
	$(INSTALL) -e ".[dev]"
	@touch $@

$(TFX_VENV)/installed: setup.py tfx_pipeline/install.sh
	tfx_pipeline/install.sh $(TFX_VENV) pytest
	@touch $@
