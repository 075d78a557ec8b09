PYTHON ?= python3
# Interpreters for the two older environments: a version, a range or a path. uv finds or downloads one.
KAGGLE_PYTHON ?= >=3.10,<3.13
MINIMUM_PYTHON ?= 3.10

BIN := .venv/bin
UV := $(BIN)/uv --quiet
PEERS := .venv-peers/bin
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
REQUIREMENTS := settings.ini setup.py pyproject.toml

KAGGLE_VERSIONS := fastai==2.8.7 'torch==2.10.*' pandas==2.2.2 'fastcore<2' scikit-learn==1.6.1
# Early releases of fastai 2.8 need this bound, and do not declare it.
PLUM_BOUND := 'plum-dispatch>=2.6,<2.10'
CORE_TESTS := $(foreach name,compat data values fastai storage formats versions,tests/test_$(name).py)

.PHONY: demo test test-kaggle test-minimum installed parity gpu export docs tutorials

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# Each stamp is remade when the requirements change.
.venv/%.installed: $(REQUIREMENTS) | $(BIN)/uv
	$(UV) pip install --python .venv --editable ".[$*]"
	touch $@

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q --numprocesses 2
	$(MAKE) test-kaggle installed

.venv-kaggle/installed: $(REQUIREMENTS) | $(BIN)/uv
	$(UV) venv --clear --python '$(KAGGLE_PYTHON)' $(@D)
	$(UV) pip install --python $(@D) --editable ".[test]" $(KAGGLE_VERSIONS) $(PLUM_BOUND)
	touch $@

test-kaggle: .venv-kaggle/installed
	.venv-kaggle/bin/pytest -q --numprocesses 2 $(CORE_TESTS)

.venv-minimum/installed: $(REQUIREMENTS) | $(BIN)/uv
	$(UV) venv --clear --python '$(MINIMUM_PYTHON)' $(@D)
	$(UV) pip install --python $(@D) --resolution lowest-direct --editable ".[test,distributed,tune,onnx]" $(PLUM_BOUND)
	touch $@

# The lower bound of every requirement, so the tests of the extras run too.
test-minimum: .venv-minimum/installed
	.venv-minimum/bin/pytest -q --numprocesses 2 $(CORE_TESTS) $(foreach name,workflows streaming distributed,tests/test_$(name).py)

# The wheel, built from the sdist, in an empty environment outside the checkout.
installed: .venv/dev.installed
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	$(UV) build --out-dir "$$directory"; \
	$(UV) venv --python .venv "$$directory/venv"; \
	$(UV) pip install --python "$$directory/venv" "$$directory"/*.whl; \
	cp tests/installed.py README.md "$$directory"; cd "$$directory"; venv/bin/python installed.py

# PyTorch Tabular needs an older pandas, so the heavy peers get their own environment, which borrows the rest from .venv.
.venv-peers/installed: .venv/dev.installed
	$(BIN)/python -m venv .venv-peers
	printf '%s\n' "$(CURDIR)" "$$($(BIN)/python $(SITE))" > "$$($(PEERS)/python $(SITE))/main.pth"
	$(PEERS)/python -m pip install --quiet 'pandas==2.2.*' pytorch_tabular==1.2.0 pytabkit==1.8.0 catboost lightgbm
	$(PEERS)/python -m pip install --quiet --no-deps deepctr-torch==0.3.0
	touch $@

parity: .venv-peers/installed
	$(PEERS)/python -m pytest -q parity

# The tests, with and without the fast path, and then the GPU benchmark. DATA holds flights.parquet and index.json.
gpu: .venv-peers/installed
	@test -d "$(DATA)" || { echo "Name the directory that contains flights.parquet: make gpu DATA=directory"; exit 1; }
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no GPU.')"
	$(BIN)/pytest -q
	$(BIN)/pytest -q --fast-gpu
	$(PEERS)/python benchmarks/gpu.py "$(DATA)"

# nbdev's documentation tools need an older fastcore. Only `make docs` has this directory on its path.
.venv/docs-overrides: | .venv/dev.installed
	$(UV) pip install --python .venv --no-deps --target $@ nbdev==3.3.26 fastcore==2.3.24 execnb==0.3.4

# Builds the manual into _docs/.
docs: .venv/docs-overrides
	@command -v quarto >/dev/null || { \
	  echo "Quarto is not on PATH. Install it from https://quarto.org, or from conda-forge:"; \
	  echo "  micromamba create -n quarto -c conda-forge quarto && micromamba run -n quarto make docs"; exit 1; }
	PYTHONPATH=$< $(BIN)/python docs/site/build.py

# Runs the tutorials and saves their outputs. Each names the files that it needs in DATA.
tutorials: .venv/docs.installed
	@test -d "$(DATA)" || { echo "Name the directory that contains the tutorials' data: make tutorials DATA=directory"; exit 1; }
	FASTTAB_DATA="$$(cd "$(DATA)" && pwd)" $(BIN)/python docs/site/run_tutorials.py nbs/tutorials/*.ipynb

export: .venv/dev.installed
	$(BIN)/ruff format
	$(BIN)/nbdev-export
