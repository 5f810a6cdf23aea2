name: wheel

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the toolkit and for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # From the source distribution, in an image that has nvcc and glibc 2.28.
      # auditwheel refuses the tag if the library needs a newer glibc or libstdc++.
      - name: Build
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source \
            --env CUDACXX=/usr/local/cuda/bin/nvcc pytorch/manylinux2_28-builder:cuda13.0 bash -ec '
              export PATH=/opt/python/cp311-cp311/bin:$PATH
              pip install build auditwheel patchelf
              python -m build --outdir dist
              auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libtorch_cpu.so \
                --wheel-dir dist dist/*-linux_x86_64.whl
              rm dist/*-linux_x86_64.whl'
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  # The same wheel under the oldest and the newest torch. The runners have no GPU, so those tests skip.
  test:
    needs: build
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.10.0" }
          - { python: "3.13", torch: "torch" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: pip install "${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -r requirements-dev.txt dist/*.whl
      - run: pytest -n auto
