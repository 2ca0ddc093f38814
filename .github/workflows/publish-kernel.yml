# Builds kernels/sgmm with kernel-builder and uploads it to the Hub. CONTRIBUTING.md has the steps.
# The job holds a token that can write to the Hub, so all that it runs is pinned to a commit. The builder's commit is
# also in kernels/sgmm/flake.nix, and its own lock file pins the rest of the toolchain.
name: Publish the kernel

on:
  workflow_dispatch:
    inputs:
      repo:
        description: The Hub kernel repository, as org/name
        required: true

permissions:
  contents: read

concurrency: publish-kernel

jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: cachix/install-nix-action@630ae543ea3a38a9a4166f03376c02c50f408342 # v31.11.0
      - uses: cachix/cachix-action@1eb2ef646ac0255473d23a5907ad7b04ce94065c # v17
        with:
          name: huggingface
      - name: Build and upload
        working-directory: kernels/sgmm
        env:
          BUILDER: github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          REPO: ${{ inputs.repo }}
        run: nix run "$BUILDER#kernel-builder" -- build-and-upload --repo-id "$REPO"
