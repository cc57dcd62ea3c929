name: Images

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    # Set the repository variable IMAGE_RUNNER to a runner with about 150 GB of free disk.
    runs-on: ${{ vars.IMAGE_RUNNER || 'self-hosted' }}
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        flavour: [cuda, rocm]
    env:
      IMAGE: ${{ vars.IMAGE_REPOSITORY || 'strop' }}:${{ github.ref_type == 'tag' && github.ref_name || github.sha }}-${{ matrix.flavour }}
      DOCKERFILE: Dockerfile.${{ matrix.flavour }}
      COMPOSE_FILE: docker-compose.yml:docker-compose.cpu.yml
    steps:
      - uses: actions/checkout@v5
      - name: Build on the real base
        run: >-
          docker build --file "$DOCKERFILE" --tag "$IMAGE" --build-arg "VERSION=$GITHUB_REF_NAME"
          --build-arg "REVISION=$GITHUB_SHA" --build-arg "SOURCE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Run each job's smoke test
        run: .github/smoke.sh
      - name: Push, if the variable IMAGE_REPOSITORY says where
        if: vars.IMAGE_REPOSITORY != '' && github.ref_type == 'tag'
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          # OWNER/NAME is on Docker's default registry. Another one's name has a dot or a port, or is localhost.
          registry=()
          if [[ $IMAGE == */* && ${IMAGE%%/*} =~ [.:]|^localhost$ ]]; then registry=("${IMAGE%%/*}"); fi
          trap 'docker logout "${registry[@]}"' EXIT
          docker login "${registry[@]}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          docker push "$IMAGE"
