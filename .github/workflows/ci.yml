name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    # .ci/run installs Debian packages as root, and MXNet's environment needs Python 3.11.
    container: python:3.11-bookworm
    timeout-minutes: 90
    env:
      # PyTorch's index of CPU wheels, which .ci/wheel needs. See CONTRIBUTING.md.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
      # The same for uv, which .ci/newest-python installs with.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
