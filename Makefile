VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
DIST ?= dist
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
PLUGINS := $(wildcard plugins/*)
READY := $(VENV)/.installed
PEERS := $(VENV)/peers
PROJECTS := .venv-projects
# With the torch that pip picks for this machine.
GPU := .venv-gpu

.DELETE_ON_ERROR:
.PHONY: demo test pytest lint soak bench bench-fashion test-hub test-ipex test-newest test-gpu test-projects digests docs picture dist dist-only

# pip would compile on one core, and the libraries' own tests too. Like pip, we pass over files for other Pythons.
$(READY): requirements-dev.txt constraints.txt pyproject.toml $(PLUGINS:=/pyproject.toml)
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --upgrade pip
	$(PYTHON) -m pip install --quiet --no-compile -r requirements-dev.txt
	$(PYTHON) -W ignore -m compileall -qq -j0 -x /tests/ $(VENV)/lib core plugins || true
	touch $@

demo: $(READY)
	test -d demo || $(PYTHON) -m trainrig init demo
	$(PYTHON) -m trainrig train demo/config.yaml
	@echo "See the curves with: $(VENV)/bin/tensorboard --logdir runs"

test: $(READY)
	$(MAKE) --no-print-directory -j2 lint pytest

pytest: $(READY)
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 4

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

soak: $(READY)
	$(PYTHON) tests/e2e/random_runs.py configs 1000 100
	$(PYTHON) tests/e2e/random_runs.py scripts 1000 100
	$(PYTHON) tests/e2e/soak.py 10
	$(PYTHON) tests/e2e/lost_machines.py 100

# An environment that sees the main one's packages, and adds its own.
define layered
	rm -rf $@
	$(PYTHON) -m venv $@
	$(PYTHON) -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> $$($@/bin/python -c "import site; print(site.getsitepackages()[0])")/main.pth
endef

$(PEERS): tests/benchmarks/requirements.txt | $(READY)
	$(layered)
	$@/bin/python -m pip install --quiet -c constraints.txt -r $<
	$@/bin/python -m pip install --quiet --no-deps open-metric-learning==4.0.0

bench: $(PEERS)
	$(PEERS)/bin/python tests/benchmarks/run.py $(ONLY)

bench-fashion: $(PEERS)
	FASHION_MNIST=$(FASHION_MNIST) $(PEERS)/bin/python tests/benchmarks/run.py fashion

test-hub: $(READY)
	$(PYTHON) -m pytest -q -m hub

test-ipex:
	python3 -m venv .venv-ipex
	.venv-ipex/bin/python -m pip install --quiet "torch==2.8.*" -e ".[examples,testing]" \
		-e "plugins/xpu_single[ipex]" $(addprefix -e ,$(filter-out plugins/xpu_single,$(PLUGINS))) \
		datasets hypothesis jsonschema matplotlib pandas pyte pytest-xdist
	.venv-ipex/bin/python -m pytest -q -n auto --maxprocesses 4 tests/core tests/plugins/test_xpu_single.py

test-gpu: $(GPU)/.installed
	TEST_DEVICE=cuda TEST_COLD_START=1 $(GPU)/bin/python -m pytest -q -rs tests/devices/test_any_device.py tests/devices/test_real_device.py

$(GPU)/.installed: pyproject.toml
	python3 -m venv $(GPU)
	$(GPU)/bin/python -m pip install --quiet -e ".[testing]" $(addprefix -e plugins/,batchsize_finder ddp elastic export fsdp sweep) hypothesis pytest-xdist
	touch $@

test-newest:
	tests/newest.sh .venv-newest $(NEWEST_PYTHON)

digests: $(READY)
	PYTHONPATH=tests $(PYTHON) tests/core/test_lightning_internals.py

$(PROJECTS)/.installed: tests/projects/requirements.txt tests/projects/requirements-no-deps.txt pyproject.toml
	python3 -m venv $(PROJECTS)
	$(PROJECTS)/bin/python -m pip install --quiet -e ".[testing]" -e plugins/tensorboard -r tests/projects/requirements.txt
	$(PROJECTS)/bin/python -m pip install --quiet --no-deps -r tests/projects/requirements-no-deps.txt
	touch $@

test-projects: $(PROJECTS)/.installed
	$(PROJECTS)/bin/python -m pytest -q -rxf tests/projects $(if $(ONLY),-k "$(ONLY)")

docs: $(READY)
	$(PYTHON) docs/generate.py

picture: $(READY)
	$(PYTHON) docs/picture.py

dist: $(READY) dist-only

dist-only:
	for project in . $(PLUGINS); do $(PYTHON) -m build --no-isolation --outdir $(DIST) $$project || exit 1; done
