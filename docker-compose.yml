# `docker compose run JOB --flag value` on NVIDIA GPUs. The other two Compose files switch to ROCm or the CPU.
name: strop

x-job: &job
  image: ${IMAGE:-strop:cuda}
  build:
    context: .
    dockerfile: Dockerfile.cuda
    args: [BASE_IMAGE, PIP_NO_INDEX]
  # Keeps a bare `docker compose up` from starting every job. `run` needs no --profile.
  profiles: [jobs]
  # Root only until the entry point has become the owner of runs/, so that results belong to the caller.
  user: ${RUN_AS:-0:0}
  cap_drop: [ALL]
  cap_add: [SETUID, SETGID, KILL]  # init needs KILL to pass SIGTERM on to another user's process
  security_opt: [no-new-privileges]
  environment:
    RUN_AS_OWNER_OF: /workspace/runs
    HF_HUB_CACHE: /workspace/${MODEL_CACHE:+host-}cache/huggingface/hub
    # These pass through where they are set.
    HF_TOKEN:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    STROP_API_KEY:
    CUDA_VISIBLE_DEVICES:
    HIP_VISIBLE_DEVICES:
    ROCR_VISIBLE_DEVICES:
    HTTP_PROXY:
    HTTPS_PROXY:
    ALL_PROXY:
    NO_PROXY:
    http_proxy:
    https_proxy:
    all_proxy:
    no_proxy:
  volumes:
    - ./runs:/workspace/runs
    - ${DATA_DIR:-./data}:/workspace/data:ro
    - cache:/workspace/cache
    - ${MODEL_CACHE:-cache}:/workspace/host-cache/huggingface/hub  # unused unless MODEL_CACHE is set
  init: true
  shm_size: 16gb
  stop_grace_period: 5m
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  qat:
    <<: *job
    entrypoint: [strop-entrypoint, qat]
  sft:
    <<: *job
    entrypoint: [strop-entrypoint, sft]
  draft:
    <<: *job
    entrypoint: [strop-entrypoint, draft]
  live:
    <<: *job
    entrypoint: [strop-entrypoint, live]
  bench:
    <<: *job
    entrypoint: [strop-entrypoint, bench]
  eval:
    <<: *job
    entrypoint: [strop-entrypoint, eval]
  pipeline:
    <<: *job
    entrypoint: [strop-entrypoint, pipeline]

volumes:
  cache:
