# The everyday commands. CMakeLists.txt describes the build itself.

BUILD ?= build
SANITIZE_BUILD ?= $(BUILD)-sanitize
JOBS ?= $(shell nproc)
PYTHON ?= /usr/bin/python3
CMAKE_FLAGS ?=

export UROCE_BUILD = $(shell realpath -m "$(BUILD)")
MAKEFLAGS += --no-print-directory

.PHONY: all test-programs test test-c sanitize demo bench lint format clean configure

all: configure
	cmake --build "$(BUILD)" --parallel $(JOBS)

configure:
	cmake -S . -B "$(BUILD)" --log-level=WARNING $(CMAKE_FLAGS)

test-programs: all
	cmake --build "$(BUILD)" --parallel $(JOBS) --target test-programs

test-c: test-programs
	ctest --test-dir "$(BUILD)" --output-on-failure --no-tests=error

test:
	tools/install-packages build test
	$(MAKE) test-c
	$(PYTHON) -m pytest tests/programs

sanitize:
	tools/install-packages build test
	$(MAKE) test-c BUILD="$(SANITIZE_BUILD)" CMAKE_FLAGS="$(CMAKE_FLAGS) -DUROCE_SANITIZE=ON"

demo bench:
	tools/install-packages build demo
	$(MAKE) all
	tools/$@

lint:
	tools/install-packages build test lint
	$(MAKE) configure
	tools/lint

format:
	find src tests tools -name '*.[ch]' -exec clang-format -i {} +

clean:
	rm -rf "$(BUILD)" "$(SANITIZE_BUILD)"
