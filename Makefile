PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
TRITON ?= 3.9.0
WHEELS := .peers/wheels
GPU_PACKAGES ?= liger-kernel==0.8.7 bitsandbytes==0.51.0 chardet==7.8.0
BUILD_FILES := pyproject.toml setup.py $(shell find src -name '*.[ch]')

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M
DEMO_ASK := printf '%s\n' 'What is the capital of Italy?' /clear 'What is a dolphin?' | $(BIN)/instep chat --temperature 0 --max-new-tokens 40

.PHONY: demo test quick kernels lint kill-loop sweeps families servers llama-cpp evaluation-harness openenv traces versions install-check hosts slurm ray gpu gpu-wheels gpu-rehearsal counts

demo: $(VENV)/.installed
	@echo '--- Before training: "What is the capital of Italy?" and "What is a dolphin?"'
	@$(DEMO_ASK) $(DEMO_MODEL)
	@echo '--- Training'
	$(BIN)/instep sft --model $(DEMO_MODEL) --data examples/questions.jsonl --out runs/demo --epochs 3
	@echo '--- After training, the same questions'
	@$(DEMO_ASK) runs/demo
	@echo '--- Go on talking with: $(BIN)/instep chat runs/demo'

# Where Python is told to write no bytecode, each of the tests' many processes would compile the source again.
test: $(VENV)/.installed-for-tests
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

# The step, the data, the checkpoints and a resume of every recipe, in under two minutes.
QUICK_TESTS := compatibility config training data/schema data/test_loss_mask.py data/test_prepare.py \
	engine/test_verbs.py engine/test_faults.py lm/test_same_step.py
quick: $(VENV)/.installed-for-tests
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(addprefix tests/,$(QUICK_TESTS)) $(PYTEST_FLAGS)

# The GPU's kernels, with no GPU: run by Triton's interpreter, then compiled for three chips.
kernels: export PYTHONPATH := $(VENV)/triton-$(TRITON)
kernels: $(VENV)/.installed-for-tests $(VENV)/triton-$(TRITON)
	TRITON_INTERPRET=1 $(BIN)/python -m pytest --numprocesses 2 tests/kernels -m 'not compiled' $(PYTEST_FLAGS)
	$(BIN)/python -m pytest --numprocesses 2 tests/kernels -m compiled $(PYTEST_FLAGS)

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kill-loop: $(VENV)/.installed-for-tests
	$(BIN)/python -m tests.kill_loop --kills 100

# Every publisher's chat template; inputs past each limit; a kill before each rename and deletion; every layout.
sweeps: $(VENV)/.installed-for-tests
	$(BIN)/python -m tests.data.template_sweep
	$(BIN)/python -m tests.data.excess
	$(BIN)/python -m tests.kill_sweep
	INSTEP_TEST_ALL_LAYOUTS=1 $(BIN)/python -m pytest $$(grep -rlE --include="test_*.py" 'INSTEP_TEST_ALL_LAYOUTS|mark\.sweep' tests)
	$(BIN)/python -m tests.longest_row

# The core tests on the oldest torch, transformers and peft that pyproject.toml allows, and on the newest that install.
CORE_TESTS ?= compatibility engine lm recipes/export recipes/test_sft.py recipes/test_qlora.py
PINS_oldest := $(shell sed -nE 's/^ *"(torch|transformers|peft)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
PINS_newest := --upgrade torch transformers peft
versions: versions-oldest versions-newest
versions-%: $(VENV)/%/.installed
	$(VENV)/$*/bin/python -m pip list | grep -E '^(torch|transformers|peft) '
	$(VENV)/$*/bin/python -m pytest --numprocesses 2 --dist loadfile $(addprefix tests/,$(CORE_TESTS)) $(PYTEST_FLAGS)

# Every family of models, from packing to export. It writes the table in docs/models.md.
families: $(VENV)/.installed-for-tests
	$(BIN)/python -m tests.families

# One rank of jobs of 8B and 70B, traced with fake tensors, beside what `plan` says of it.
traces: $(VENV)/.installed-for-tests
	$(BIN)/python -m tests.traced_rank

# GGUF files of each family in the real llama.cpp and Ollama, whose programs must be on the PATH.
servers: $(VENV)/.installed-for-tests
	$(BIN)/python -m pytest tests/recipes/export/in_real_servers.py $(PYTEST_FLAGS)

# `instep verify` on the real llama.cpp, with each fault planted in it. RUN calls tools; STALE is a GGUF of other weights.
llama-cpp: $(VENV)/.installed-for-tests $(RUN)/model-q8_0.gguf
	$(BIN)/python -m tests.llama_cpp $(RUN) --right $(RUN)/model-q8_0.gguf --stale $(STALE)

%/model-q8_0.gguf: %/model/config.json
	$(BIN)/instep export $* --format gguf --gguf-type q8_0 --out $@

# lm-evaluation-harness through `instep serve` and through transformers. GSM8K is a file of that data set's rows.
evaluation-harness: $(VENV)/harness/.installed
	$(VENV)/harness/bin/python -m tests.evaluation_harness $(GSM8K)

# grpo on an OpenEnv environment that is served on loopback.
OPENENV ?= $(VENV)/openenv
openenv: $(VENV)/.installed-for-tests $(OPENENV)
	PYTHONPATH=$(abspath $(OPENENV)) $(BIN)/python -m pytest tests/rl/with_openenv.py $(PYTEST_FLAGS)

# Builds the wheel and the sdist, and trains from an installed copy outside the checkout.
install-check: $(VENV)/.installed-for-tests
	$(BIN)/python -m tests.install

# Each of these three starts a small cluster on this machine, trains on it and stops it. See docs/clusters.md.
hosts slurm: $(VENV)/.installed-for-tests
	$(BIN)/python -m tests.clusters.$@

ray: $(VENV)/.installed-for-tests
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[ray]'
	$(BIN)/python -m tests.clusters.ray_cluster

# Runs in the environment at hand, whose torch was built for the GPU. It needs no network.
gpu:
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $(WHEELS)-site $(WHEELS)/*.whl)
	$(PYTHON) setup.py --quiet egg_info build_ext --inplace
	PYTHONPATH=src:$(WHEELS)-site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(PARTS) $(GPU_FLAGS)

# For a GPU machine with no network: fetches packages that it may lack, for `make gpu` to use there.
gpu-wheels:
	rm -rf $(WHEELS) $(WHEELS)-site
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --platform manylinux_2_24_x86_64 --dest $(WHEELS) $(GPU_PACKAGES)

# Launches, bytes moved and host waits on the simulated device, with and without the GPU's kernels.
counts: $(VENV)/.installed-for-tests $(VENV)/triton-$(TRITON)
	PYTHONPATH=$(VENV)/triton-$(TRITON) TRITON_INTERPRET=1 $(BIN)/python -m benchmarks.counts

# Every part of `make gpu`, at toy size on the CPU.
gpu-rehearsal: $(VENV)/.installed-for-tests
	$(BIN)/python -m benchmarks.gpu --rehearse --data examples/questions.jsonl --out runs/gpu-rehearsal $(PARTS)

$(VENV)/.installed: $(BUILD_FILES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-for-tests: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[test]'
	@touch $@

# Without the whole `test` extra, whose peers have floors of their own. Delete the folder to look for newer releases.
$(VENV)/oldest/.installed $(VENV)/newest/.installed: $(VENV)/%/.installed: $(BUILD_FILES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile $(PINS_$*) --editable '.[quantize]' \
		gguf pytest pytest-xdist pytest-timeout hypothesis scikit-learn
	@touch $@

# instep comes second, since the harness brings an older chardet than instep can use.
$(VENV)/harness/.installed: $(BUILD_FILES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile $(TORCH) 'lm-eval[api,hf]==0.4.13'
	$(@D)/bin/python -m pip install --quiet --no-compile --editable '.[serve]'
	@touch $@

# In a folder of its own, since other libraries act differently when they find Triton.
$(OPENENV): | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --target $@ openenv==0.10.0

$(VENV)/triton-$(TRITON): | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$(TRITON)
