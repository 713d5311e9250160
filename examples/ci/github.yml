# Copy to .github/workflows/images.yml. It builds each cell on a CPU runner, verifies that digest on a GPU runner,
# and only then moves the cell's tag. Set the repository variables and secrets that `env` names, and the runners' labels.
# The actions run on Node 24, so a self-hosted runner must be of version 2.329 or later.
name: images

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: images-${{ github.ref }}

env:
  IMGTOOL_SOURCE: ${{ vars.IMGTOOL_SOURCE }} # a git+https:// address of imgtool, with a commit
  REGISTRY: ${{ vars.REGISTRY }}
  CACHE: ${{ vars.REGISTRY }}/team/train-cache

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.cells.outputs.matrix }}
    steps:
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v8.2.0
      - run: uv tool install "$IMGTOOL_SOURCE"
      - id: cells
        run: |
          matrix=$(imgtool matrix --format github)
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"

  build:
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    # Each needs 40 GB of disk, and an engine set up as in imgtool's buildkit/daemon.json.
    runs-on: [self-hosted, linux, "${{ matrix.platforms == 'linux/arm64' && 'arm64' || 'x64' }}"]
    env:
      CELL: ${{ matrix.name }}
      CANDIDATE: ${{ matrix.tag }}-${{ github.sha }}
    steps:
      - uses: actions/checkout@v6
        with:
          submodules: recursive
      - uses: astral-sh/setup-uv@v8.2.0
      - uses: docker/login-action@v4
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: uv tool install "$IMGTOOL_SOURCE"
      - run: |
          rm -rf "$RUNNER_TEMP/out" && mkdir "$RUNNER_TEMP/out"
          imgtool build --only "$CELL" --tag "$CANDIDATE" --push --cache-from "$CACHE" --cache-to "$CACHE" \
            --sbom "$RUNNER_TEMP/out" --json >"$RUNNER_TEMP/out/build.json"
          jq -er '.findings[] | select(.id == "check.push") | .evidence.reference' \
            "$RUNNER_TEMP/out/build.json" >"$RUNNER_TEMP/out/reference"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: build-${{ matrix.name }}
          path: ${{ runner.temp }}/out

  verify:
    needs: [plan, build]
    # A cell that failed has no reference, and fails here alone.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    # Give each GPU runner the names of the cells that it can run as labels.
    runs-on: [self-hosted, "${{ matrix.name }}"]
    steps:
      # This gives verify the config, and removes the files that this runner's last job left.
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          name: build-${{ matrix.name }}
      - uses: astral-sh/setup-uv@v8.2.0
      - uses: docker/login-action@v4
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: uv tool install "$IMGTOOL_SOURCE"
      - run: |
          reference=$(cat reference)
          imgtool verify "$reference" --require-gpu --recipe all --json >report.json
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: verify-${{ matrix.name }}
          path: |
            reference
            report.json

  promote:
    needs: [plan, verify]
    if: ${{ !cancelled() && needs.plan.result == 'success' && github.ref == 'refs/heads/main' }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ubuntu-24.04
    env:
      TAG: ${{ matrix.tag }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: verify-${{ matrix.name }}
      - uses: astral-sh/setup-uv@v8.2.0
      - uses: docker/login-action@v4
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: uv tool install "$IMGTOOL_SOURCE"
      # This requires the cell's newest GPU. Leave out --arch to require a report from each.
      - run: |
          reference=$(cat reference)
          imgtool promote "$reference" --tag "$TAG" --report report.json --arch "${ARCH##*,}"
