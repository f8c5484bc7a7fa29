# Each target sets up what it needs in $(VENV). `make TORCH= test` leaves torch and its tests out.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
SOURCES := $(shell find rpcfast -name '*.pyx' -o -name '*.pxd')

.PHONY: build demo test lint bench bench-baseline bench-check soak sanitize dist clean

build: $(VENV)/.built

$(VENV)/.built: $(SOURCES) setup.py pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'setuptools>=70.1' 'cython>=3.1'
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(PIP) --no-build-isolation --editable .
	$(BIN)/python -m compileall -q rpcfast
	touch $@

$(VENV)/.%-extra: pyproject.toml | build
	$(PIP) $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"])')
	touch $@

$(VENV)/.torch: | build
	$(PIP) $(TORCH)
	touch $@

WITH_TORCH := $(if $(TORCH),$(VENV)/.torch)

demo: build
	$(BIN)/python examples/word_index.py

test: build $(VENV)/.test-extra $(WITH_TORCH)
	$(BIN)/python -m pytest $(ARGS)

# cython-lint looks for pycodestyle on the PATH.
lint: $(VENV)/.lint-extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(SOURCES) $$(find tests bench -name '*.pyx')
	$(BIN)/mypy

BENCH_NEEDS := build $(VENV)/.test-extra $(VENV)/.bench-extra $(WITH_TORCH)

bench: $(BENCH_NEEDS)
	$(BIN)/python -m pytest bench --capture=no $(ARGS)

bench-baseline: $(BENCH_NEEDS)
	$(BIN)/python -m pytest bench/test_overhead.py --benchmark-save=baseline

bench-check: $(BENCH_NEEDS)
	@ls .benchmarks/*/*_baseline.json >/dev/null 2>&1 || { echo "Run make bench-baseline first."; exit 1; }
	$(BIN)/python -m pytest bench/test_overhead.py --benchmark-compare --benchmark-compare-fail=min:20%

soak: $(BENCH_NEEDS)
	$(BIN)/python bench/soak.py $(ARGS)

# Builds a copy with AddressSanitizer and UBSan, and runs the tests on it. Needs gcc.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: build $(VENV)/.test-extra
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files --cached --others --exclude-standard | tar -cT - | tar -xC build/sanitize
	cd build/sanitize && CFLAGS='-O1 -g -fno-omit-frame-pointer $(SANITIZERS)' LDFLAGS='$(SANITIZERS)' \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	cd build/sanitize && PYTHONPATH=$$PWD PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:log_path=$$PWD/sanitizer \
		UBSAN_OPTIONS=print_stacktrace=1:log_path=$$PWD/sanitizer \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -m 'not unsanitized' $(ARGS)
	! grep -E 'ERROR|runtime error' build/sanitize/sanitizer.* 2>/dev/null

dist: build
	$(PIP) build
	$(BIN)/python -m build

clean:
	rm -rf build dist *.egg-info $(VENV)
	find rpcfast -name '*.so' -delete
