# `make help` lists the targets.
PYTHON ?= python3
VENV ?= .venv
STROP_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/strop
export STROP_CACHE

JOBS := $(patsubst jobs/%/job.py,%,$(wildcard jobs/*/job.py))
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := $(PIP) install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
# The launcher needs no torch, so a mistake or a submission to a cluster does not wait for it to install.
JOB_NEEDS := $(VENV)/$(if $(filter docker k8s,$(value RUNNER)),.launcher,.jobs)

# A job's NAME=value reaches the launcher through the environment, so neither Make nor a shell expands it.
ifneq ($(filter $(JOBS) pipeline upload fetch image,$(MAKECMDGOALS)),)
GIVEN := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
GIVEN := $(filter-out PYTHON VENV STROP_CACHE STROP_TEST_DATA,$(GIVEN))
$(foreach name,$(GIVEN),$(eval unexport $(name))$(eval export MAKE_GIVEN_$(name) := $$(value $(name))))
MAKEOVERRIDES :=
endif

.PHONY: help $(JOBS) pipeline upload fetch image install llama-cpp lm-eval bitsandbytes lint format test test-quick test-integration
.PHONY: test-release install-tests test-gpu benchmark-gpu gpu-wheels images
.DELETE_ON_ERROR:

help: ## Show this list
	@echo 'Jobs. Any NAME=value becomes --name value, and HELP=1 lists the settings:'
	@for job in $(JOBS); do printf '  make %-18s%s\n' $$job "$$(tr -d '"' < jobs/$$job/__init__.py)"; done
	@echo 'Add RUNNER=docker or RUNNER=k8s, and GPU=nvidia, amd or none, to run one in a container.'
	@echo 'Other targets:'
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-18s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

$(JOBS): $(JOB_NEEDS)
	@exec $(BIN)/python -m tools.launch $@

pipeline: $(JOB_NEEDS) ## Run the steps of CONFIG=FILE, or else sft, qat, draft and bench, and sum them up on one page
	@exec $(BIN)/python -m tools.launch $@

upload: $(VENV)/.launcher ## Copy FROM=PATH to the cluster's claim, into data/ or TO=PATH
	@exec $(BIN)/python -m tools.launch $@

fetch: $(VENV)/.launcher ## Copy RUN=runs/JOB/latest from the claim, and check its digests
	@exec $(BIN)/python -m tools.launch $@

image: $(VENV)/.launcher ## Build one image, for GPU=nvidia, amd or none; IMAGE= names it, and PUSH=1 pushes it
	@exec $(BIN)/python -m tools.launch $@

install: $(VENV)/.jobs ## Build the virtual environment and fetch llama.cpp's converter; the jobs do so on first use
	$(BIN)/python -m shared.engines.converter

install-tests: $(VENV)/.dev $(VENV)/.llama-cpp-wheel

llama-cpp: $(VENV)/.llama-cpp ## Add llama.cpp to the virtual environment; without it, qat compiles its own

bitsandbytes: $(VENV)/.bitsandbytes ## Add bitsandbytes, for sft's LOAD_IN=

lm-eval: $(VENV)/.lm-eval ## Add lm-evaluation-harness, for eval's TASKS=

lint: $(VENV)/.dev ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Reformat the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Side by side, because mypy uses one core.
test: $(VENV)/.dev ## Lint, types and the quick tests
	@$(MAKE) --no-print-directory --jobs 2 lint test-quick

test-quick: $(VENV)/.dev
	$(PYTEST) --tier quick -n auto --maxprocesses 8 --dist worksteal

test-integration: $(VENV)/.dev $(VENV)/.llama-cpp ## Each job against its real consumer, and Compose and Kubernetes
	$(PYTEST) --tier integration -n 2 --dist loadfile --no-loadscope-reorder --durations 5

test-release: $(addprefix $(VENV)/.,dev llama-cpp lm-eval trackers) ## Long trainings, all faults, ranks, images, peers
	$(PYTEST) --tier release -n 2 --dist loadfile --durations 5

# Where the folder gpu-wheels is, these run in PYTHON itself, which needs torch and transformers, and no network.
GPU_WHEELS ?= $(wildcard gpu-wheels)
GPU_PYTHON ?= 3.12
GPU_NEEDS := $(if $(GPU_WHEELS),,$(VENV)/.dev)
GPU_RUN := $(if $(GPU_WHEELS),$(PYTHON) -m tools.offline run $(GPU_WHEELS),$(BIN)/python -m)

test-gpu: $(GPU_NEEDS) ## The tests that need a GPU; PARTS="sft qat" chooses some
	$(GPU_RUN) pytest $(if $(PARTS),$(PARTS:%=tests/gpu/test_%.py),tests/gpu)

benchmark-gpu: $(GPU_NEEDS) ## Speed and memory on a GPU, as one JSON file; PARTS="sft trainer" chooses some
	$(GPU_RUN) benchmarks.gpu $(PARTS)

gpu-wheels: $(VENV)/.jobs $(VENV)/.llama-cpp-wheel ## Fetch what those two need on a machine without network
	$(BIN)/python -m tools.offline collect $@ $(GPU_PYTHON)

include benchmarks/benchmarks.mk

# Both would get the tag IMAGE, so each adds its own ending to it.
flavour = $(if $(IMAGE),IMAGE="$$IMAGE$(if $(findstring :,$(notdir $(IMAGE))),-,:)$(1)")
images: ## Build the CUDA and ROCm images; IMAGE=x names them x:cuda and x:rocm
	$(call flavour,cuda) docker compose --file docker-compose.yml build $(firstword $(JOBS))
	$(call flavour,rocm) docker compose --file docker-compose.yml --file docker-compose.rocm.yml build $(firstword $(JOBS))

# Silent, because RENDER=1 prints its manifests.
$(VENV)/.launcher: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else \
		"Strop needs Python 3.11 or later. Name one with PYTHON=python3.12.")'
	@$(PYTHON) -m venv $(VENV) >&2
	@>&2 $(INSTALL) psutil pydantic-settings pyyaml rich
	@touch $@

$(VENV)/.jobs: pyproject.toml constraints.txt | $(VENV)/.launcher
	@echo 'Installing torch and the other dependencies into $(VENV). This takes a few minutes, once.'
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.jobs
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -m shared.engines.converter
	@touch $@

$(VENV)/.lm-eval $(VENV)/.bitsandbytes: $(VENV)/.%: $(VENV)/.jobs
	$(INSTALL) --editable '.[$*]'
	@touch $@

# The release tests use these, and no job needs them.
$(VENV)/.trackers: $(VENV)/.jobs
	$(INSTALL) tensorboard wandb mlflow
	@touch $@

# The wheel is kept outside the checkout. Building it needs no torch, so `make -j` does that beside the other installs.
$(VENV)/.llama-cpp-wheel: constraints.txt | $(VENV)/.launcher
	CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE='$(CURDIR)/shared/engines/llama-cpp.cmake' $$CMAKE_ARGS" $(PIP) wheel --no-deps \
		--constraint constraints.txt --find-links "$$STROP_CACHE/wheels" --wheel-dir "$$STROP_CACHE/wheels" llama-cpp-python
	@touch $@

$(VENV)/.llama-cpp: $(VENV)/.llama-cpp-wheel | $(VENV)/.jobs
	$(INSTALL) --find-links "$$STROP_CACHE/wheels" llama-cpp-python
	@touch $@
