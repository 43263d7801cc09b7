name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        # The oldest Ubuntu runners, because their glibc becomes the packages' floor.
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-14, macos-15-intel, windows-2022]
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - run: npm run package
      - name: Answer a prompt from the installed packages
        run: |
          mkdir "$RUNNER_TEMP/try" && cp release/*.tgz "$RUNNER_TEMP/try" && cd "$RUNNER_TEMP/try"
          npm init --yes && npm install --ignore-scripts ./*.tgz
          npx --no llamaloop run --model smollm2-135m --max-tokens 8 "Hello"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: release/*.tgz

  gpu-package:
    strategy:
      fail-fast: false
      matrix:
        include:
          - gpu: vulkan
            toolkit: shaderc=2026.2 glslang=16.3 libvulkan-headers libvulkan-loader spirv-headers
          - gpu: cuda
            toolkit: cuda-version=12 cuda-nvcc cuda-cudart-dev cuda-driver-dev cuda-cccl libcublas-dev
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: toolkit
          create-args: ${{ matrix.toolkit }}
      - name: Build and pack
        env:
          GPU: ${{ matrix.gpu }}
          # Fewer than llama.cpp's default, to end within a job's six hours. Newer cards compile the PTX.
          CMAKE_CUDA_ARCHITECTURES: 75-virtual;80-virtual;86-real;89-real;90-virtual
        run: |
          export VULKAN_SDK="$MAMBA_ROOT_PREFIX/envs/toolkit"
          export PATH="$PATH:$VULKAN_SDK/bin"
          npm run build -- --gpu "$GPU"
          npm run package
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.gpu }}
          path: release/llamaloop-linux-*.tgz

  draft:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [package, gpu-package]
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: built
      - name: Attach the packages to a draft release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft \
            built/*/llamaloop-[ldw]*.tgz built/ubuntu-22.04/llamaloop-[0-9]*.tgz
