name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test

  smoke:
    # The real bases do not fit a standard runner, so a plain Python one stands in.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        flavour: [cuda, rocm]
    env:
      IMAGE: strop:${{ matrix.flavour }}
      DOCKERFILE: Dockerfile.${{ matrix.flavour }}
      COMPOSE_FILE: docker-compose.yml:docker-compose.cpu.yml
    steps:
      - uses: actions/checkout@v5
      - run: docker build --file "$DOCKERFILE" --build-arg BASE_IMAGE=python:3.12 --tag "$IMAGE" .
      - name: Run each job's smoke test
        run: .github/smoke.sh
