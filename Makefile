PYTHON ?= python3
VENV ?= .venv
RUN ?= runs/goals

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
INSTALL := $(PIP) install --constraint constraints.txt
# mypy and editors can follow only a strict editable install, which is a tree of links.
EDITABLE := --config-settings editable_mode=strict --editable
BYTECODE := $(BIN)/python -m compileall -q build
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --durations 20
RECORD := $(BIN)/relay-gym tilings record --out runs/tilings.csv.gz
LAYERS := app fuzz agents wrappers envs benchmarks compilers graph core
FILES := $(shell find -L $(LAYERS) -type f -not -name '*.pyc' | sort | cksum | cut -d' ' -f1)
# CompilerGym has no wheel for other processors, such as aarch64. Its tests are skipped there.
HAS_COMPILERGYM := $(filter x86_64,$(shell uname -m))

.PHONY: docs tilings tiling-weights run-time-weights rewrite-weights
.PHONY: help install train weights layout-weights witnesses test test-slow lint perf results compilergym relay check-install constraints

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

install: $(VENV)/.files-$(FILES) ## Make a virtual environment with relay-gym in it

train: install ## Train an agent on GraphBuild-v1, and score it beside the baselines
	$(BIN)/relay-gym train --env GraphBuild-v1 --out $(RUN)

weights: install ## Train the shipped agent of GraphBuild-v1 again; it resumes if it is stopped
	$(BIN)/relay-gym train --env GraphBuild-v1 --pretrained --out runs/weights
	cp runs/weights/weights.npz agents/goals/

tilings: install ## Record the table of Optimize-v1 into runs/, on an idle machine; it resumes
	mkdir -p runs
	$(RECORD) --threads 2 --rows 11000
	$(RECORD) --threads 2 --rows 17000 --target 'llvm -mcpu=haswell'
	$(RECORD) --threads 1 --rows 20000
	$(RECORD) --threads 1 --rows 22000 --target 'llvm -mcpu=haswell'

tiling-weights: install ## Fit the shipped ranker and policy of Optimize-v1 to the shipped table
	$(BIN)/relay-gym train --env Optimize-v1 --pretrained --out agents/tuning/shipped

run-time-weights: install ## Time kernels, and fit the reward `model` of Optimize-v2 to them
	$(BIN)/python perf/run_times.py

layout-weights: install ## Train the shipped cost model of Layout-v1 again; it resumes too
	$(BIN)/relay-gym train --env Layout-v1 --pretrained --out agents/cost_model/shipped

rewrite-weights: install ## Train the shipped agent of Rewrite-v0 again; it resumes too
	$(BIN)/relay-gym train --env Rewrite-v0 --pretrained --out runs/rewrite-weights
	cp runs/rewrite-weights/weights.npz agents/rewriting/

witnesses: install ## Mine the witnesses of GraphBuild-v1 into runs/; it resumes too
	$(BIN)/python -m relay_gym.agents.goals.mining runs/witnesses

test: $(VENV)/.dev install relay ## Run the tests, except the slow ones
	$(PYTEST) -m 'not slow and not download'

test-slow: $(VENV)/.dev install relay ## Run the slow tests
	$(PYTEST) -m 'slow and not download'

lint: $(VENV)/.dev install ## Run ruff, mypy and the layer check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p relay_gym
	$(BIN)/lint-imports

perf: $(VENV)/.dev install relay ## Measure every target beside its peer; ARGS=--quick for a short run
	$(INSTALL) --requirement perf/requirements.txt
	$(BIN)/python perf/run.py $(ARGS)

docs: $(VENV)/.dev install ## Build the manual as a site in site/
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

results: install ## Make docs/reference/results.md from the stored measurements
	$(BIN)/python perf/page.py

check-install: $(VENV)/.dev ## Install a wheel (or FROM=git) outside the checkout, and use it
	$(BIN)/python .ci/check_install.py $(or $(FROM),wheel)

compilergym: $(VENV)/.compilergym install ## Install CompilerGym

relay: install ## Install real Relay, where it has a wheel
	$(BIN)/relay-gym toolchain install relay --if-available

constraints: ## Pin what the virtual environment holds now in constraints.txt
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(VENV)/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(EDITABLE) .
	$(BYTECODE)
	touch $@ $(VENV)/.files-$(FILES)

# The tree of links is made again whenever a file is added or removed.
$(VENV)/.files-$(FILES): | $(VENV)/.base
	@if [ ! -e $@ ]; then rm -f $(VENV)/.files-*; $(INSTALL) --no-deps $(EDITABLE) . && $(BYTECODE) && touch $@; fi

$(VENV)/.compilergym: $(VENV)/.base
	$(INSTALL) $(EDITABLE) '.[compilergym]'
	$(PIP) install --no-deps compiler_gym==0.2.5 gym==0.26.2
	touch $@

$(VENV)/.dev: $(VENV)/.base $(if $(HAS_COMPILERGYM),$(VENV)/.compilergym)
	$(INSTALL) $(EDITABLE) '.[dev,llm,minari,onnx,pyg,ray,tensorboard]'
	$(BYTECODE)
	touch $@
