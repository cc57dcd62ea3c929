# docker compose -f docker-compose.yml -f docker-compose.cpu.yml run JOB
x-cpu: &cpu
  image: ${IMAGE:-strop:cpu}
  build:
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.12}
  deploy: !reset null

services:
  qat: *cpu
  sft: *cpu
  draft: *cpu
  live: *cpu
  bench: *cpu
  eval: *cpu
  pipeline: *cpu
