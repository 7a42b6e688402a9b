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

# These also run on the NCCL route: on the strict backend, and in gpu-check on NCCL itself.
ROUTE_TESTS := $(addprefix test/distributed/,algorithms collectives pipeline test_tensor_parallel.py \
	data_parallel/test_fsdp.py data_parallel/test_ddp.py data_parallel/test_weight_deltas.py \
	data_parallel/test_attaching.py test_expert_parallel.py test_gather_weights.py) \
	test/scaling test/dispatch/test_subclass_collectives.py test/test_stored_weights.py
GPU_TESTS := test/distributed/transport/test_on_a_gpu.py test/distributed/transport/test_nodes.py \
	test/codec/test_triton_kernels.py
RECIPE ?= fp8
KERNEL_SECONDS ?= 150
TEST_SECONDS ?= 1200
IN_PLACE := PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH}

.PHONY: demo demo-nodes test test-ranks test-codec test-matrix test-slow test-frameworks \
	lint gpu-check accuracy bench

demo: $(BASE)
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --nproc-per-node \
		$$($(PYTHON) -c 'import torch; print(max(torch.cuda.device_count(), 2))') \
		examples/train_fsdp2.py --recipe $(RECIPE)

demo-nodes: $(DEV)
	OMP_NUM_THREADS=1 $(IN_PLACE):examples $(PYTHON) -m torch.distributed.run --standalone \
		--nproc-per-node 4 test/two_node_demo.py

# The codec's tests keep one core busy, so they run beside the others.
test: $(DEV)
	$(MAKE) --jobs 2 --output-sync --no-print-directory test-ranks test-codec

test-ranks: $(DEV)
	$(PYTHON) -m pytest -m 'not slow' --ignore test/slow --ignore test/codec
	RANKS_BACKEND=strict $(PYTHON) -m pytest $(ROUTE_TESTS)

test-codec: $(DEV)
	$(PYTHON) -m pytest -m 'not slow' test/codec
	TRITON_INTERPRET=1 $(PYTHON) -m pytest -m 'not slow' test/codec/test_triton_kernels.py

test-matrix:
	$(MAKE) test TORCH=oldest VENV=.venv-oldest
	$(MAKE) test TORCH=newest VENV=.venv-newest

test-slow: $(DEV)
	$(PYTHON) -m pytest test/slow --ignore test/slow/frameworks
	$(PYTHON) -m pytest -m slow --ignore test/slow
	TRITON_INTERPRET=1 $(PYTHON) -m pytest -m slow test/codec/test_triton_kernels.py
	$(MAKE) test-frameworks TORCH=frameworks VENV=.venv-frameworks

test-frameworks: $(DEV)
	$(PYTHON) -m pytest test/slow/frameworks

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

gpu-check: $(DEV)
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a GPU")'
	$(IN_PLACE) timeout $(KERNEL_SECONDS) $(PYTHON) benchmarks/gpu.py; kernels=$$?; \
		RANKS_BACKEND=nccl timeout $(TEST_SECONDS) $(PYTHON) -m pytest $(GPU_TESTS) $(ROUTE_TESTS) \
		&& exit $$kernels

accuracy: $(DEV)
	$(PYTHON) -m pytest test/accuracy
	$(PYTHON) benchmarks/pretrained.py --docs
	$(PYTHON) benchmarks/zero_gradients.py --docs

# Needs root, for the limited link, and about 40 minutes on two cores.
bench: $(DEV)
	for name in codec collectives steps deltas attaching export host projection accuracy pretrained \
		zero_gradients fine_tuning convergence; do \
		$(PYTHON) benchmarks/$$name.py --docs || exit; done
	$(PYTHON) benchmarks/p2p.py --docs --gbit 1 --include-quantization \
		--data-type fp16 bf16 e4m3fn e5m2 int8 int4

$(VENV)/.base: pyproject.toml requirements/$(TORCH).txt $(KERNELS)
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --no-compile -r requirements/$(TORCH).txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PYTHON) -m pip install --quiet --no-compile -r requirements/$(TORCH).txt -r requirements/dev.txt
	touch $@
