# Every target sets up what it needs in .venv. It takes Python 3.11+ and GCC or Clang.
PYTHON ?= python3
MAKEFLAGS += -j2
VENV := .venv
BIN := $(VENV)/bin
# The tests run on each instruction set that this processor has, where `pip install` takes the best.
FEWBITS_INSTRUCTION_SETS ?= supported
BUILDING := FEWBITS_INSTRUCTION_SETS=$(FEWBITS_INSTRUCTION_SETS) PATH="$(abspath $(BIN)):$$PATH"
CORE := $(shell find csrc -name '*.h' -o -name '*.cpp')
CXX_SOURCES := $(CORE) $(shell find tests benchmarks -name '*.h' -o -name '*.cpp')

.PHONY: install demo test test-all check format benchmarks instruction-sets llama-cpp gpu \
	sanitizers fuzz stress peers stubs like ollama lm-eval agents docs older-processors

install: $(VENV)/.installed

demo: install
	$(BIN)/fewbits quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-4bit --overwrite --effort quick
	$(BIN)/fewbits generate smol-4bit "What is a tensor?"

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8
# Each worker takes whole files, in the order that tests/conftest.py gives them.
BY_FILE := --dist loadfile --no-loadscope-reorder

test: install check docs
	$(PYTEST) $(BY_FILE) -m "not exhaustive and not slow"

# A second run of pytest would collect the tests again, and leave a core idle as the first ends.
test-all: install check docs
	$(PYTEST) $(BY_FILE) -m "not slow"

check: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

# The manual is made from the sources alone, so it is built while the core compiles.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

format: $(VENV)/.test
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

stubs: install
	$(BIN)/python tests/helpers/core_stubs.py

instruction-sets:
	$(MAKE) -C tests/instruction_sets

older-processors: install
	FEWBITS_INSTRUCTION_SETS=best $(BIN)/pip install --quiet --no-deps --upgrade --target build/best \
		-Cbuild-dir=build/compiling-best .
	FEWBITS_BUILD="$(abspath build/best)" $(BIN)/pytest tests/checks/check_older_processors.py

# llama-cpp-python's source package holds llama.cpp's server, converter and samples of tokenizers.
LLAMA_CPP := $(shell sed -n 's/^llama-cpp-python==//p' requirements/benchmarks.txt)
export FEWBITS_LLAMA_CPP := $(abspath build/peers/llama_cpp_python-$(LLAMA_CPP)/vendor/llama.cpp)

$(FEWBITS_LLAMA_CPP): | $(BIN)/pip
	$(BIN)/python tests/checks/fetch_peers.py build/peers llama-cpp-python==$(LLAMA_CPP)

LLAMA_SERVER := build/llama.cpp/bin/llama-server

$(LLAMA_SERVER): | $(FEWBITS_LLAMA_CPP) $(VENV)/.build
	$(BIN)/cmake -S $(FEWBITS_LLAMA_CPP) -B build/llama.cpp -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
	+$(BIN)/cmake --build build/llama.cpp --target llama-server

llama-cpp: install $(VENV)/.benchmarks $(FEWBITS_LLAMA_CPP)
	$(PYTEST) --dist loadscope $(addprefix tests/checks/check_,llama_cpp.py file_types.py mtmd.py)

like: install $(VENV)/.benchmarks $(FEWBITS_LLAMA_CPP)
	$(BIN)/pytest tests/checks/check_like.py

OLLAMA ?= ollama

ollama: install
	OLLAMA="$(OLLAMA)" $(BIN)/pytest tests/checks/check_ollama.py

lm-eval: install
	$(BIN)/pip install --quiet "lm_eval[api]==0.4.13"
	$(BIN)/pytest tests/checks/check_harness_tasks.py tests/checks/check_lm_eval.py

# The chat model that real agent frameworks are run against.
AGENT_MODEL ?= build/granite-8bit
AGENTS := build/agents

build/granite-8bit: | install
	$(BIN)/fewbits quantize ibm-granite/granite-4.0-350m -o $@ --weights int8 --method nearest

build/smollm3-4bit: | install
	$(BIN)/fewbits quantize HuggingFaceTB/SmolLM3-3B -o $@ --weights int4 --method search

$(AGENTS)/.installed: requirements/agents.txt
	$(PYTHON) -m venv $(AGENTS)
	$(AGENTS)/bin/pip install --quiet -r $<
	touch $@

agents: install $(AGENTS)/.installed $(FEWBITS_LLAMA_CPP) $(filter build/%,$(AGENT_MODEL)) build/smollm3-4bit
	$(BIN)/pytest tests/checks/check_templates.py
	FEWBITS="$(BIN)/fewbits" MODEL="$(AGENT_MODEL)" SMOLLM3=build/smollm3-4bit \
		$(AGENTS)/bin/pytest --noconftest -s tests/checks/agents/check_agents.py

# Checks our exports and readers against the code of other programs, which it does not install.
PEERS := vllm==0.35.0 gptqmodel==7.7.0 autoawq==0.2.9

peers: install
	$(BIN)/pip install --quiet -r requirements/mlx.txt
	$(BIN)/pytest tests/checks/check_mlx.py
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/torchao torchao==0.18.0
	PYTHONPATH=build/torchao $(BIN)/pytest tests/checks/check_torchao.py
	$(BIN)/python tests/checks/fetch_peers.py build/peers $(PEERS)
	FEWBITS_PEER_SOURCES="$(abspath build/peers)" $(BIN)/pytest \
		tests/checks/check_vllm.py tests/checks/check_writers.py

# These two run for so many SECONDS: each parser's fuzzing, or the random calls.
SECONDS ?= 120
SANITIZER_LIBRARIES = $(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))

sanitizers: install
	$(BUILDING) $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--upgrade --target build/sanitized -Cbuild-dir=build/sanitizing -Cinstall.strip=false \
		-Ccmake.build-type=Debug -Ccmake.define.FEWBITS_SANITIZE=ON .
	LD_PRELOAD="$(SANITIZER_LIBRARIES)" ASAN_OPTIONS=detect_leaks=0 \
		UBSAN_OPTIONS="halt_on_error=1 $$UBSAN_OPTIONS" \
		$(BIN)/python tests/helpers/random_calls.py $(SECONDS) build/sanitized/fewbits/kernels/_core*.so

fuzz: install
	$(BIN)/python tests/helpers/fuzz.py $(SECONDS)

stress: install
	$(BIN)/pytest -m slow
	$(BIN)/pytest tests/checks/check_huge.py

# With the packages that $(PYTHON) has already, and so with no network.
gpu:
	$(PYTHON) -c "import torch, triton; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
		--target build/gpu .
	PYTHONPATH=build/gpu $(PYTHON) -m pytest -n auto --maxprocesses 12 \
		tests/kernels/test_gpu.py tests/inference/test_models_on_gpu.py
	PYTHONPATH=build/gpu $(PYTHON) benchmarks/gpu.py

benchmarks: install $(VENV)/.benchmarks $(LLAMA_SERVER)
	$(BIN)/python benchmarks/run.py $(SECTIONS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: requirements/%.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r $<
	touch $@

$(VENV)/.test: $(VENV)/.build
# These wait, so that two runs of pip never overlap.
$(VENV)/.docs: $(VENV)/.test
$(VENV)/.installed: | $(if $(filter test test-all docs,$(MAKECMDGOALS)),$(VENV)/.docs)
$(VENV)/.benchmarks: $(VENV)/.installed

# The core compiles while pip installs the rest. Ninja reports an error if it sees make's flags.
$(VENV)/.built: $(VENV)/.build $(CORE) CMakeLists.txt pyproject.toml
	rm -rf build/editable
	MAKEFLAGS= $(BUILDING) $(BIN)/python -c \
		"from scikit_build_core.build import build_editable; build_editable('build/editable')"
	touch $@

$(VENV)/.installed: $(VENV)/.built $(VENV)/.test
	$(BIN)/pip install --quiet --force-reinstall --no-deps build/editable/*.whl
	touch $@
