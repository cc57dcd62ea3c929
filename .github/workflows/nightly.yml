name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        target: [test-integration, test-release]
    # The tests of the images need root on Debian, and buildah needs mounts and a /tmp that is no overlay.
    container:
      image: python:3.11-bookworm
      options: --privileged --init
      volumes: [/mnt/tmp:/tmp]
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$PWD" && chmod 1777 /tmp
      - run: make ${{ matrix.target }}
