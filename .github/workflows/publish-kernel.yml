# Builds kernels/sgmm with kernel-builder and uploads it to the Hub. CONTRIBUTING.md has the steps.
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
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: cachix/install-nix-action@v31
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      - name: Build and upload
        working-directory: kernels/sgmm
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          REPO: ${{ inputs.repo }}
        run: nix run github:huggingface/kernels#kernel-builder -- build-and-upload --repo-id "$REPO"
