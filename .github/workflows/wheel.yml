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
  # CUDA 12.9 is the first that compiles for the whole sm100 family. Its wheels run on any CUDA 12 driver.
  build:
    strategy:
      fail-fast: false
      matrix:
        cuda: ["12.9", "13.0"]
        machine: [x86_64, aarch64]
        include:
          - { machine: x86_64, runner: ubuntu-24.04, image: manylinux2_28-builder }
          - { machine: aarch64, runner: ubuntu-24.04-arm, image: manylinuxaarch64-builder }
    runs-on: ${{ matrix.runner }}
    env:
      CUDA: ${{ matrix.cuda }}
      MACHINE: ${{ matrix.machine }}
      IMAGE: pytorch/${{ matrix.image }}:cuda${{ matrix.cuda }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the toolkit and for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # From the source distribution, in an image that has nvcc and glibc 2.28.
      # auditwheel refuses the tag if the library needs a newer glibc or libstdc++.
      # The build tag, such as 12cuda, gives each toolkit's wheel a name of its own.
      - name: Build
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source --env CUDA --env MACHINE \
            --env CUDACXX=/usr/local/cuda/bin/nvcc --env FP8BLK_CUDA_ARCHS=all "$IMAGE" bash -ec '
              export PATH=/opt/python/cp311-cp311/bin:$PATH
              pip install build auditwheel patchelf wheel
              python -m build --outdir dist
              auditwheel repair --plat manylinux_2_28_$MACHINE --only-plat --exclude libtorch_cpu.so \
                --wheel-dir dist dist/*-linux_$MACHINE.whl
              rm dist/*-linux_$MACHINE.whl
              wheel tags --build ${CUDA%.*}cuda --remove dist/*.whl'
      - uses: actions/upload-artifact@v4
        with:
          name: dist-cuda${{ matrix.cuda }}-${{ matrix.machine }}
          path: dist

  # Each wheel under the oldest or the newest torch. The runners have no GPU, so those tests skip.
  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { wheel: cuda12.9-x86_64, runner: ubuntu-24.04, python: "3.13", torch: "torch" }
          - { wheel: cuda13.0-x86_64, runner: ubuntu-24.04, python: "3.10", torch: "torch==2.10.0" }
          - { wheel: cuda12.9-aarch64, runner: ubuntu-24.04-arm, python: "3.10", torch: "torch==2.10.0" }
          - { wheel: cuda13.0-aarch64, runner: ubuntu-24.04-arm, python: "3.13", torch: "torch" }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.wheel }}
          path: dist
      - run: pip install "${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -r requirements-dev.txt dist/*.whl
      - run: pytest -n auto
