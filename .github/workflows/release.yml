# Builds and checks a release, and keeps its files with the run. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  dist:
    runs-on: ubuntu-24.04
    # Debian 12 as root, like .ci/run. Only root can check the image's file capabilities.
    container: rust:1.95.0-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # `cargo install --git` fetches from this checkout, so it must not be shallow.
          fetch-depth: 0
          persist-credentials: false

      - uses: mamba-org/setup-micromamba@v2
        id: conda
        with:
          environment-name: release
          create-args: cargo-deny=0.19 kubernetes-helm
          init-shell: none

      - name: Install the other tools
        env:
          CONDA_TOOLS: ${{ steps.conda.outputs.environment-path }}
        run: |
          echo "$CONDA_TOOLS/bin" >> "$GITHUB_PATH"
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update
          apt-get install --yes --no-install-recommends \
            libc6-arm64-cross libcap2-bin python3-venv qemu-user umoci
          rustup component add llvm-tools
          rustup target add aarch64-unknown-linux-gnu

      - name: Compare the tag with the version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

      - run: cargo deny --locked --workspace check licenses
      - run: cargo xtask dist --aarch64 --pgo
      - run: cargo xtask dist --aarch64 --check

      - uses: actions/upload-artifact@v4
        with:
          name: pdproxy-${{ github.sha }}
          path: target/dist
          if-no-files-found: error
