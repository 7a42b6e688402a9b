# Each target sets up what it needs in VENV, on the PyTorch that requirements/TORCH.txt names.
# To use an environment that has everything already, pass PYTHON=python3.
TORCH ?= default
VENV ?= .venv
ifeq ($(origin PYTHON),command line)
BASE :=
DEV :=
else
PYTHON := $(VENV)/bin/python
BASE := $(VENV)/.base
DEV := $(VENV)/.dev
endif
KERNELS := setup.py $(wildcard float8comm/codec/csrc/*)

.PHONY: demo test test-matrix test-slow lint gpu-check bench

demo: $(BASE)
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --nproc-per-node \
		$$($(PYTHON) -c 'import torch; print(max(torch.cuda.device_count(), 2))') \
		examples/train_fsdp2.py

test: $(DEV)
	$(PYTHON) -m pytest --ignore test/slow --ignore test/gpu
	TRITON_INTERPRET=1 $(PYTHON) -m pytest test/gpu/test_triton_kernels.py

test-matrix:
	$(MAKE) test TORCH=oldest VENV=.venv-oldest
	$(MAKE) test TORCH=newest VENV=.venv-newest

test-slow: $(DEV)
	$(PYTHON) -m pytest test/slow

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

gpu-check: $(DEV)
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a GPU")'
	timeout 450 sh -c '$(PYTHON) -m pytest test/gpu; tests=$$?; \
		PYTHONPATH=. $(PYTHON) benchmarks/gpu.py && exit $$tests'

# Needs root, for the limited link, and about 40 minutes on two cores.
bench: $(DEV)
	for name in codec collectives steps projection accuracy convergence; do \
		$(PYTHON) benchmarks/$$name.py --docs || exit; done
	$(PYTHON) benchmarks/p2p.py --docs --gbit 1 --include-quantization \
		--data-type fp16 bf16 e4m3fn e5m2 int8 int4

$(VENV)/.base: pyproject.toml requirements/$(TORCH).txt $(KERNELS)
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -r requirements/$(TORCH).txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PYTHON) -m pip install --quiet -r requirements/$(TORCH).txt -r requirements/dev.txt
	touch $@
