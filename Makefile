# Each target does its own set-up: a virtual environment in .venv, then the kernels.
PYTHON ?= python3
CONFIG ?= cluster.yaml
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Where PYTHONDONTWRITEBYTECODE is set, every process would otherwise compile the source again.
COMPILE := $(BIN)/python -m compileall -q repertory actors core native
KERNELS := $(shell find native -name '*.pyx' -o -name '*.pxd')
HEADERS := $(shell find native -name '*.h')

.PHONY: train test mutants sanitize lowest newest lint dist package docs bench gpu-check clean

train: .venv/built
	$(BIN)/python -m actors.launch $(CONFIG)

test: .venv/built .venv/tools
	$(COMPILE) tests/support
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup $(TESTFLAGS)

mutants: .venv/built .venv/tools
	$(BIN)/python -m mutants $(ONLY)

sanitize: .venv/built .venv/tools
	.ci/check-memory

lowest:
	PYTHON=$(PYTHON) .ci/check-versions lowest

newest:
	PYTHON=$(PYTHON) .ci/check-versions newest

lint: .venv/built .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(KERNELS)
	$(BIN)/lint-imports

# The wheel is built from the sdist. The kernels need only an old libc, so auditwheel just has to retag it.
dist: .venv/tools
	rm -rf dist
	$(BIN)/python -m build --quiet --outdir dist
	$(BIN)/auditwheel repair --patcher none --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

package: .venv/built dist
	.ci/check-package dist/*.whl

docs: .venv/built .venv/tools
	$(BIN)/python -m docs.generate
	$(BIN)/python -m mkdocs build --strict

bench: .venv/built .venv/tools
	$(PIP) minatar
	$(COMPILE)
	$(BIN)/python -m bench.compare

# It installs nothing, so that it works without a network. PYTHON must have a CUDA build of PyTorch.
gpu-check:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m bench.gpu $(GPUFLAGS)

clean:
	rm -rf .venv .peers build dist site *.egg-info native/*.so native/*/*.so

# torch goes first, so that the pinned build is the one that everything else finds.
.venv/torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	touch $@

.venv/built: .venv/torch pyproject.toml setup.py $(KERNELS) $(HEADERS)
	$(PIP) --editable .
	touch $@

.venv/tools: .venv/torch pyproject.toml
	$(BIN)/python -c "import tomllib; e = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; print(*e['dev'], sep='\n')" >$@.txt
	$(PIP) --requirement $@.txt
	touch $@
