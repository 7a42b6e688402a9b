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

# The tests that the NCCL route can change, in the parts of gpu-check.
ROUTE_collectives := $(addprefix test/distributed/,algorithms collectives) \
	test/dispatch/test_subclass_collectives.py
ROUTE_data-parallel := $(addprefix test/distributed/data_parallel/,test_fsdp.py test_ddp.py \
	test_running_sums.py test_attaching.py)
ROUTE_state := test/scaling test/distributed/data_parallel/test_weight_deltas.py \
	test/test_stored_weights.py test/distributed/weight_sync/test_sharded_senders.py
ROUTE_model-parallel := $(addprefix test/distributed/,pipeline test_tensor_parallel.py \
	test_expert_parallel.py test_gather_weights.py)
ROUTE_transport := $(addprefix test/distributed/transport/,test_on_a_gpu.py test_nodes.py)
ROUTE_PARTS := transport collectives data-parallel state model-parallel
ROUTE_TESTS := $(foreach part,$(ROUTE_PARTS),$(ROUTE_$(part)))
# Of those, these add only an order of calls to what the rest show, so `make test` skips them there.
SAME_ON_ANY_ROUTE := $(ROUTE_transport) test/dispatch/test_subclass_collectives.py \
	test/distributed/data_parallel/test_attaching.py test/test_stored_weights.py \
	test/distributed/test_gather_weights.py test/distributed/weight_sync/test_sharded_senders.py \
	test/distributed/data_parallel/test_running_sums.py
# These use none of PyTorch's private parts that the rest do not.
SAME_ON_ANY_TORCH := test/accuracy test/check test/codec/test_kernels.py test/test_docs.py \
	test/codec/test_deltas.py test/test_format.py test/test_layout.py \
	test/distributed/transport/test_strict_backend.py test/distributed/weight_sync/test_sync_files.py \
	test/integrations/test_save_fp8.py
# These keep one core busy, so they run beside those that have several ranks.
ONE_PROCESS := test/codec test/dispatch/test_writes.py test/test_tensor.py test/test_layout.py \
	test/test_microscaling.py test/distributed/weight_sync/test_sync_files.py \
	$(addprefix test/distributed/transport/,test_nccl.py test_streams.py)

MARKS := not slow
STRICT_TESTS := $(filter-out $(SAME_ON_ANY_ROUTE),$(ROUTE_TESTS))
ifneq ($(TORCH),default)
LEFT_OUT := $(SAME_ON_ANY_TORCH)
STRICT_TESTS := test/distributed/algorithms test/distributed/data_parallel/test_ddp.py
endif
PYTEST = $(PYTHON) -m pytest -m '$(MARKS)' $(addprefix --ignore ,$(LEFT_OUT))
RECIPE ?= fp8
PART_SECONDS ?= 480
IN_PLACE := PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH}
# Python compiles what the tests import, once. That is far quicker than pip compiling everything.
PIP_INSTALL = $(PYTHON) -m pip install --quiet --no-compile -r requirements/$(TORCH).txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-nodes test test-gloo test-kernels-and-route test-matrix test-slow test-frameworks \
	lint gpu-check has-gpu accuracy bench

demo: $(BASE)
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --nproc-per-node \
		$$($(PYTHON) -c 'import torch; print(max(torch.cuda.device_count(), 2))') \
		examples/train_fsdp2.py --recipe $(RECIPE)

demo-nodes: $(DEV)
	OMP_NUM_THREADS=1 $(IN_PLACE):examples:benchmarks $(PYTHON) -m torch.distributed.run --standalone \
		--nproc-per-node 4 test/two_node_demo.py

test: $(DEV)
	$(MAKE) --jobs 2 --output-sync --no-print-directory test-gloo test-kernels-and-route

test-gloo: $(DEV)
	$(PYTEST) --ignore test/slow $(addprefix --ignore ,$(ONE_PROCESS))

test-kernels-and-route: $(DEV)
	$(PYTEST) $(filter-out $(LEFT_OUT),$(ONE_PROCESS))
	$(if $(LEFT_OUT),,TRITON_INTERPRET=1 $(PYTEST) test/codec/test_triton_kernels.py)
	RANKS_BACKEND=strict $(PYTEST) $(STRICT_TESTS)

test-matrix:
	$(MAKE) test TORCH=oldest VENV=.venv-oldest
	$(MAKE) test TORCH=newest VENV=.venv-newest

download-%:
	$(MAKE) .venv-$*/.torch TORCH=$* VENV=.venv-$*

# All that `make test` and `make test-matrix` leave out.
test-slow: $(DEV)
	$(PYTHON) -m pytest test/slow --ignore test/slow/frameworks
	$(MAKE) test MARKS=slow
	RANKS_BACKEND=strict $(PYTHON) -m pytest $(SAME_ON_ANY_ROUTE)
	for torch in oldest newest; do $(MAKE) test TORCH=$$torch VENV=.venv-$$torch MARKS= LEFT_OUT= \
		STRICT_TESTS='$(ROUTE_TESTS)' || exit; done
	$(MAKE) test-frameworks TORCH=frameworks VENV=.venv-frameworks

test-frameworks: $(DEV)
	$(PYTHON) -m pytest test/slow/frameworks

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Since PyTorch 2.15 there are two NCCL backends.
gpu-check: has-gpu
	$(MAKE) gpu-check-kernels; status=$$?; for backend in 0 1; do \
		TORCH_DIST_USE_NCCL2=$$backend $(MAKE) --keep-going gpu-check-speed \
		$(addprefix gpu-check-,$(ROUTE_PARTS)) || status=1; done; exit $$status

ON_NCCL = NCCL_LAUNCH_ORDER_IMPLICIT=1 RANKS_BACKEND=nccl $(IN_PLACE) timeout $(PART_SECONDS)

gpu-check-kernels: has-gpu
	$(ON_NCCL) sh -c 'timeout $$(($(PART_SECONDS) / 2)) $(PYTHON) benchmarks/gpu.py; status=$$?; \
		$(PYTHON) -m pytest test/codec/test_triton_kernels.py && exit $$status'

gpu-check-speed: has-gpu
	$(ON_NCCL) $(PYTHON) -m torch.distributed.run --standalone --nproc-per-node \
		$$($(PYTHON) -c 'import torch; n = torch.cuda.device_count(); print(n if n > 1 else 4)') \
		benchmarks/beside_nccl.py

$(addprefix gpu-check-,$(ROUTE_PARTS)): gpu-check-%: has-gpu
	$(ON_NCCL) $(PYTEST) $(ROUTE_$*)

has-gpu: $(DEV)
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a GPU")'

accuracy: $(DEV)
	$(PYTHON) -m pytest test/accuracy
	$(PYTHON) benchmarks/pretrained.py --docs

# Needs root, for the limited link, and about two hours on two cores.
bench: $(DEV)
	for name in codec collectives steps deltas export weight_sync host projection accuracy pretrained \
		fine_tuning convergence; do \
		$(PYTHON) benchmarks/$$name.py --docs || exit; done

$(VENV)/.torch: requirements/$(TORCH).txt
	python3 -m venv $(VENV)
	$(PIP_INSTALL)
	touch $@

$(VENV)/.base: $(VENV)/.torch pyproject.toml $(KERNELS)
	$(PIP_INSTALL) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements/dev.txt
	$(PIP_INSTALL) -r requirements/dev.txt
	touch $@
