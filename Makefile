# Each target sets up what it needs in $(VENV). `make TORCH= test` leaves torch and its tests out.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
FREE_PYTHON ?= $(shell command -v python3.14t)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
SOURCES := $(shell find rpcfast -name '*.pyx' -o -name '*.pxd')
LOCK := rpcfast/_runtime/lock.h build_support/runtime_lock.py

# Three test files at a time, since tests wait as much as they compute. JOBS=0 runs them in turn.
JOBS ?= 3
PYTEST := $(abspath $(BIN))/python -m pytest --numprocesses=$(JOBS) --dist=loadfile
# The tests whose messages take another path when there is no shared memory.
BOTH_PATHS := tests/_rpc tests/_rref tests/_serialize/test_arrays.py tests/_cluster/test_faults.py \
	tests/project/test_chaos.py

.PHONY: build extensions packages demo test test-zeromq test-free-threaded lint reference \
	bench bench-baseline bench-check soak sanitize dist clean

build: $(VENV)/.built

$(VENV)/.tools: pyproject.toml
	@echo "Installing the build tools in $(VENV)"
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(PIP) 'setuptools>=70.1' 'cython>=3.1,<3.4'
	@touch $@

extensions: $(VENV)/.tools
	@$(BIN)/python setup.py --quiet build_ext --inplace

$(VENV)/.built: $(SOURCES) $(LOCK) setup.py $(VENV)/.tools
	@echo "Compiling the extensions"
	@$(MAKE) --no-print-directory extensions
	@echo "Installing rpcfast and its dependencies"
	@$(PIP) --no-build-isolation --editable .
	@$(BIN)/python -m compileall -q rpcfast
	@touch $@

$(VENV)/.%-extra: pyproject.toml | $(VENV)/.tools
	$(PIP) $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"])')
	touch $@

$(VENV)/.torch: | $(VENV)/.tools
	$(PIP) $(TORCH)
	touch $@

WITH_TORCH := $(if $(TORCH),$(VENV)/.torch)

packages: $(VENV)/.lint-extra $(VENV)/.test-extra $(WITH_TORCH)

demo: build
	$(BIN)/python examples/word_index.py

test: build $(VENV)/.test-extra $(WITH_TORCH)
	$(PYTEST) $(ARGS)

test-zeromq: build $(VENV)/.test-extra $(WITH_TORCH)
	$(PYTEST) --zeromq-only $(or $(ARGS),$(BOTH_PATHS))

# Free-threaded Python has an environment of its own, and its extensions lie beside the others.
FREE_VENV := .venv-free-threaded
ON_FREE_PYTHON = $(MAKE) --no-print-directory PYTHON=$(FREE_PYTHON) VENV=$(FREE_VENV) TORCH=

test-free-threaded:
	@test -n "$(FREE_PYTHON)" || { echo "Put python3.14t on the PATH, or set FREE_PYTHON."; exit 1; }
	$(ON_FREE_PYTHON) test

# stubtest imports each extension, and these import torch.
NEED_TORCH := rpcfast/_torch/% rpcfast/_autograd/%
STUBBED := $(filter-out $(if $(TORCH),,$(NEED_TORCH)),$(filter %.pyx,$(SOURCES)))
# A stub leaves out what only other extensions use.
STUBTEST_FLAGS := --concise --mypy-config-file pyproject.toml --ignore-missing-stub \
	--ignore-disjoint-bases --allowlist tests/stubtest_allowlist.txt --ignore-unused-allowlist

# cython-lint looks for pycodestyle on the PATH.
lint: build packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(SOURCES) $$(find tests bench -name '*.pyx')
	$(BIN)/mypy
	@echo stubtest
	@$(BIN)/stubtest $(STUBTEST_FLAGS) $(subst /,.,$(STUBBED:.pyx=))

reference: build $(VENV)/.test-extra $(WITH_TORCH)
	$(BIN)/python docs/make_reference.py

BENCH_NEEDS := build $(VENV)/.test-extra $(VENV)/.bench-extra $(WITH_TORCH)

bench: $(BENCH_NEEDS)
	$(if $(FREE_PYTHON),$(ON_FREE_PYTHON) build)
	$(if $(FREE_PYTHON),FREE_THREADED_PYTHON=$(FREE_VENV)/bin/python) $(BIN)/python bench/run.py $(ARGS)

bench-baseline: $(BENCH_NEEDS)
	$(BIN)/python -m pytest bench/test_overhead.py --benchmark-save=baseline

bench-check: $(BENCH_NEEDS)
	@ls .benchmarks/*/*_baseline.json >/dev/null 2>&1 || { echo "Run make bench-baseline first."; exit 1; }
	$(BIN)/python -m pytest bench/test_overhead.py --benchmark-compare --benchmark-compare-fail=min:20%

soak: $(BENCH_NEEDS)
	$(BIN)/python bench/soak.py $(ARGS)

# Builds a copy with AddressSanitizer and UBSan, and runs the tests on it, with shared memory and
# then without. Needs gcc.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_PYTEST = cd build/sanitize && PYTHONPATH=$$PWD PYTHONMALLOC=malloc \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:log_path=$$PWD/sanitizer \
	UBSAN_OPTIONS=print_stacktrace=1:log_path=$$PWD/sanitizer \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	$(PYTEST) -m 'not unsanitized'

sanitize: build $(VENV)/.test-extra
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files --cached --others --exclude-standard | tar -cT - | tar -xC build/sanitize
	cd build/sanitize && CFLAGS='-O1 -g -fno-omit-frame-pointer $(SANITIZERS)' LDFLAGS='$(SANITIZERS)' \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	$(SANITIZED_PYTEST) $(ARGS)
	$(SANITIZED_PYTEST) --zeromq-only $(or $(ARGS),$(BOTH_PATHS))
	! grep -E 'ERROR|runtime error' build/sanitize/sanitizer.* 2>/dev/null

dist: build
	$(PIP) build
	$(BIN)/python -m build

clean:
	rm -rf build dist *.egg-info $(VENV) $(FREE_VENV)
	find rpcfast -name '*.so' -delete
