PYTHON ?= python3
EXTRAS = doctor,vision,hf,onnx,openvino,cluster,dev
# The versions that the project is developed against. The package itself takes a range.
TORCH ?= torch==2.14.1 torchvision==0.29.1 transformers==5.27.1

.PHONY: setup mxnet demo test test-all test-oldest test-newest lint schema wheels

setup: .venv/.ready
	.venv/bin/python -m torchmedic.kernels.native.build

.venv/.ready: pyproject.toml Makefile
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(TORCH) --editable ".[$(EXTRAS)]"
	touch $@

# For bench sparse --backend mxnet. MXNet's last release needs an old NumPy, and Python 3.11.
mxnet: .venv-mxnet/.ready

.venv-mxnet/.ready: Makefile
	test -x .venv-mxnet/bin/pip || $(PYTHON) -m venv .venv-mxnet
	.venv-mxnet/bin/pip install --quiet mxnet==1.9.1 numpy==1.23.5 "scipy<1.12" memray
	.venv-mxnet/bin/python -c "import mxnet"
	touch $@

demo: SHELL = bash
demo: export TIMEFORMAT = the whole program took %1R s
demo: export PATH := $(CURDIR)/.venv/bin:$(PATH)
demo: setup
	time torchmedic run -- python examples/predict.py
	time python examples/predict.py

test: setup
	.venv/bin/pytest -m "not slow"

test-all: test
	.venv/bin/pytest -m slow

# The tests, under the oldest versions that pyproject.toml allows together. TESTS picks a part.
test-oldest: setup
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python .venv-oldest
	.venv/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--editable ".[vision,hf,onnx,openvino,cluster]" "pytest>=8" "hypothesis>=6.100" "jsonschema>=4.18"
	.venv-oldest/bin/pytest $(TESTS)

# The quick tests of what runs inside a user's program, under the newest Python that torch supports.
# uv fetches that Python unless it is on the path, or NEWEST_PYTHON is its own path.
NEWEST_PYTHON ?= 3.14
test-newest: setup
	.venv/bin/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	.venv/bin/uv pip install --quiet --python .venv-newest $(TORCH) \
		--editable ".[vision,hf,onnx,openvino]" pytest hypothesis jsonschema
	.venv-newest/bin/pytest -m "not slow" $(or $(TESTS),tests/runtime tests/graph tests/kernels)

# For any Linux with glibc 2.28 or later. It needs GCC for both CPUs, which .ci/arm-tools installs.
wheels:
	rm -f dist/torchmedic-*.whl
	for machine in x86_64 aarch64; do \
		MANYLINUX_MACHINE=$$machine $(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist . || exit; \
	done

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# After a change to the records of a run.
schema: setup
	.venv/bin/python -m torchmedic.records.runschema
