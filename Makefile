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

# Markers choose the tests, and pyproject.toml explains them.
MARKS := not slow
ON_STRICT := route and not same_on_any_route
ifneq ($(TORCH),default)
LEFT_OUT := same_on_any_torch
ON_STRICT := route_on_every_torch
endif
PYTEST = $(UNDER) $(PYTHON) -m pytest
matching = -m '($1)$(if $(MARKS), and ($(MARKS)))$(if $(LEFT_OUT), and not $(LEFT_OUT))'
# Some files take seconds to import, so pytest is given only those that name one of these markers.
files_with = $(sort $(shell grep -rlw --include 'test_*.py' --exclude-dir slow \
	$(addprefix -e mark.,$1) test))

RECIPE ?= fp8
# A command for the GPU targets to run Python under, such as compute-sanitizer.
UNDER ?=
PART_SECONDS ?= $(if $(UNDER),0,480)
IN_PLACE := PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH}
# Python compiles what the tests import, once. That is far quicker than pip compiling everything.
PIP_INSTALL = $(PYTHON) -m pip install --quiet --no-compile -r requirements/$(TORCH).txt
NO_DEPS := $(wildcard requirements/$(TORCH)-no-deps.txt)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-nodes test test-gloo test-kernels-and-route test-matrix test-slow test-frameworks \
	test-engines test-s3 test-vllm lint gpu-check gpu-check-short has-gpu accuracy bench

demo: $(BASE)
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --nproc-per-node \
		$$($(PYTHON) -c 'import torch; print(max(torch.cuda.device_count(), 2))') \
		examples/train_fsdp2.py --recipe $(RECIPE)

demo-nodes: $(DEV)
	OMP_NUM_THREADS=1 $(IN_PLACE):examples:benchmarks $(UNDER) $(PYTHON) -m torch.distributed.run \
		--standalone --nproc-per-node 4 test/two_node_demo.py

test: $(DEV)
	$(MAKE) --jobs 2 --output-sync --no-print-directory test-gloo test-kernels-and-route

test-gloo: $(DEV)
	$(PYTEST) $(call matching,not one_process) --ignore test/slow

test-kernels-and-route: $(DEV)
	$(PYTEST) $(call matching,one_process) $(call files_with,one_process)
	$(if $(LEFT_OUT),,TRITON_INTERPRET=1 $(PYTEST) $(call matching,kernels) $(call files_with,kernels))
	RANKS_BACKEND=strict $(PYTEST) $(call matching,$(ON_STRICT)) $(call files_with,route)

test-matrix:
	$(MAKE) test TORCH=oldest VENV=.venv-oldest
	$(MAKE) test TORCH=newest VENV=.venv-newest

download-%:
	$(MAKE) .venv-$*/.torch TORCH=$* VENV=.venv-$*

# All that `make test` and `make test-matrix` leave out.
test-slow: $(DEV)
	$(PYTHON) -m pytest test/slow $(addprefix --ignore test/slow/,frameworks engines s3 vllm)
	$(MAKE) test MARKS=slow
	RANKS_BACKEND=strict $(PYTHON) -m pytest -m same_on_any_route $(call files_with,route)
	for torch in oldest newest; do $(MAKE) test TORCH=$$torch VENV=.venv-$$torch MARKS= LEFT_OUT= \
		ON_STRICT=route || exit; done
	$(MAKE) test-frameworks TORCH=frameworks VENV=.venv-frameworks
	$(MAKE) test-engines TORCH=engines VENV=.venv-engines
	$(MAKE) test-s3 TORCH=s3 VENV=.venv-s3
	$(MAKE) test-vllm TORCH=vllm VENV=.venv-vllm

test-frameworks test-engines test-s3 test-vllm: test-%: $(DEV)
	$(PYTHON) -m pytest test/slow/$*

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

ROUTE_PARTS := $(addprefix gpu-check-,transport collectives data-parallel state model-parallel)
ON_NCCL = RANKS_BACKEND=nccl $(IN_PLACE) timeout $(PART_SECONDS)
# Times mean nothing under another command.
TIMED = $(if $(UNDER),,$1)

gpu-check-%: LEFT_OUT :=

gpu-check: has-gpu
	backends=$$($(PYTHON) test/nccl_backends.py) || exit; \
	$(MAKE) --keep-going -o has-gpu $(call TIMED,gpu-check-kernel-speed) gpu-check-kernels; status=$$?; \
	for backend in $$backends; do TORCH_DIST_USE_NCCL2=$$backend $(MAKE) --keep-going -o has-gpu \
		$(call TIMED,gpu-check-speed) $(ROUTE_PARTS) gpu-check-others || status=1; done; exit $$status

gpu-check-kernel-speed: has-gpu
	$(ON_NCCL) $(PYTHON) benchmarks/gpu.py

gpu-check-speed: has-gpu
	$(ON_NCCL) $(PYTHON) -m torch.distributed.run --standalone --nproc-per-node \
		$$($(PYTHON) -c 'import torch; n = torch.cuda.device_count(); print(n if n > 1 else 4)') \
		benchmarks/beside_nccl.py

gpu-check-kernels: has-gpu
	$(ON_NCCL) $(PYTEST) $(call matching,kernels) $(call files_with,kernels)

$(ROUTE_PARTS): gpu-check-%: has-gpu
	$(ON_NCCL) $(PYTEST) $(call matching,route(part="$*")) $(call files_with,route)

gpu-check-others: has-gpu
	$(ON_NCCL) $(PYTEST) $(call matching,gpu and not route) $(call files_with,gpu)

# The kernels, the streams and the main job, for CI.
gpu-check-short: has-gpu
	$(MAKE) --jobs 2 --output-sync --no-print-directory -o has-gpu \
		gpu-check-kernels gpu-check-streams demo-nodes

gpu-check-streams: has-gpu
	$(ON_NCCL) $(PYTEST) $(call matching,gpu or streams) $(call files_with,gpu streams)

has-gpu: $(DEV)
	@$(UNDER) $(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a GPU")'

accuracy: $(DEV)
	$(PYTHON) -m pytest test/accuracy
	$(PYTHON) benchmarks/pretrained.py --docs

# Needs root, for the limited link, and about two hours on two cores.
bench: $(DEV)
	for name in codec collectives steps deltas export weight_sync host projection accuracy pretrained \
		fine_tuning convergence muon; do \
		$(PYTHON) benchmarks/$$name.py --docs || exit; done

$(VENV)/.torch: requirements/$(TORCH).txt $(NO_DEPS)
	python3 -m venv $(VENV)
	$(PIP_INSTALL)
	$(if $(NO_DEPS),$(PIP_INSTALL) --no-deps -r $(NO_DEPS))
	touch $@

$(VENV)/.base: $(VENV)/.torch pyproject.toml $(KERNELS)
	$(PIP_INSTALL) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements/dev.txt
	$(PIP_INSTALL) -r requirements/dev.txt
	touch $@
