# docker compose -f docker-compose.yml -f docker-compose.rocm.yml run JOB
x-rocm: &rocm
  image: ${IMAGE:-strop:rocm}
  build:
    dockerfile: Dockerfile.rocm
  deploy: !reset null
  devices: [/dev/kfd, /dev/dri]
  # The entry point finds the GPUs' group by itself. RENDER_GID matters only with RUN_AS.
  group_add: [video, "${RENDER_GID:-109}"]

services:
  qat: *rocm
  sft: *rocm
  draft: *rocm
  live: *rocm
  bench: *rocm
  eval: *rocm
  pipeline: *rocm
