# What README.md and the user pages of docs/ show, in any release. See test_documented_names.py.
every job:
  flags: >
    model trust-remote-code data eval-data columns out overwrite device dtype seed dry-run smoke config max-unusable
    keep-passed compile verbose quiet chat-template-kwargs system prompt-format report-to for-gpu
  values: SMOKE=1 DEVICE=cpu+DTYPE=fp32 DTYPE=bf16 RUNNER=local
  files: report.html report.json metrics.jsonl settings.yaml run.json checkpoint
  report: format job status settings environment inputs outputs metrics checks notes tables verdict figures commands
  metrics: rows rows_dropped rows_cut memory_bytes gpu_memory_bytes disk_bytes gpu_disk_bytes host_bytes download_bytes hours gpu_hours

qat:
  flags: >
    layers student convert format rest rotate ternary-embeddings alpha distance-layers sensitivity-tokens block-tokens
    block-epochs steps end-to-end-code-lr validation-rows eval-rows other-data other-rows max-kl max-length batch-tokens
    gpus nodes node-rank leader wait-minutes size bits built-in-share metric min-accuracy max-drop accuracy-rows split-from
  values: >
    SIZE=5GB BITS=3.5 FORMAT=q4_k_m FORMAT=iq4_xs FORMAT=f16 CONFIG=qwen-27b
    LAYERS=7,8 LAYERS=0-3,9 ROTATE=0 ROTATE=1 LLAMA_CPP=0 STUDENT=a.gguf+CONVERT=1+FORMAT=q2_0 FORMAT=pq2_0 FORMAT=tq2_0 CONFIG=smollm2-cpu
    CONFIG=bonsai-27b
  negated: rotate llama-cpp
  files: model.gguf
  metrics: >
    kl_before kl_after kl_student distance_before distance_after agreement_before agreement_after objective_before
    objective_after kl_other_before kl_other_after codes_changed codes_changed_share bits_per_weight ternary_share
    file_bytes kl_p99_after domains
  checks: written values kl max_kl kl_student untouched llama_cpp llama_cpp_tokenizer llama_cpp_long beats_stock size

sft:
  flags: >
    template tokenizer max-length eval-share epochs batch-size batch-tokens recompute lr lora-rank eval-every
    save-minutes save-dtype samples sample-tokens min-stop-share sharding gpus nodes node-rank leader wait-minutes
    metric min-accuracy max-drop accuracy-rows split-from config-to
  values: >
    TEMPLATE=auto TEMPLATE=chat TEMPLATE=alpaca TEMPLATE=tools SHARDING=fsdp+GPUS=8 CONFIG=alpaca-small CONFIG=lora-8b
    CONFIG=fsdp-8b
  files: model adapter checkpoint/candidate-model
  metrics: trained_tokens eval_loss_before eval_loss_after stopped_before stopped_after trained_tokens_per_second
  checks: finite updated eval_loss reload stop_tokens template stops

draft:
  flags: >
    stages drafter server api-key-file engine engine-args tp concurrency max-new-tokens max-length retries max-failed
    served-model max-server-gap method distil distil-temperature init-drafter serve-with serve-on serve-args target-gguf
    served-prompts min-speedup beat-lookup load-target
    draft-layers anchors block-size weights lr softmax-tokens half-blocks states-from cache-states eval-tokens
    eval-temperature timed-prompts min-acceptance rows batch-size sharding gpus nodes node-rank leader wait-minutes
  values: >
    STAGES=prepare,regenerate STAGES=train,evaluate ENGINE=sglang STATES_FROM=sglang WEIGHTS=gamma WEIGHTS=dpace
    CONFIG=smollm2-cpu CONFIG=qwen3-8b CONFIG=kimi-k2-8xmi300x
  files: prompts.jsonl regenerated.jsonl drafter checkpoint/drafter
  metrics: >
    rows_cut_off turns_left_out rows_retokenised acceptance_length acceptance_by_position acceptance_length_sampled
    speedup lookup_acceptance_length lookup_speedup
  checks: server finite export acceptance agreement lossless served served_drafts served_answers speedup beats_lookup
  lines:
    regenerated.jsonl: id prompt answer finish_reason reply

eval:
  flags: >
    against metric min-accuracy max-drop split-from eval-rows max-new-tokens batch-size tasks server served-model
    api-key-file against-served-model against-key-file
  values: METRIC=label METRIC=tool_call METRIC=mine.py:right TASKS=gsm8k,ifeval CONFIG=reasoning
  files: answers.jsonl
  metrics: >
    metric rows_scored accuracy accuracy_interval accuracy_against accuracy_difference accuracy_difference_interval
    rows_gained rows_lost stop_share loss kl recall confusion invented_labels tokens_per_second
  checks: finite min_accuracy max_drop
  lines:
    answers.jsonl: prompt expected answer correct stopped where answer_against correct_against

live:
  flags: >
    server engine engine-args keep-serving api-key-file watch idle-minutes rollback recover train-context rank optimizer
    optimizer-state save-minutes eval-rows max-gap max-regression share-dir projection kl-weight kl-data kl-rows recall-data
  values: ENGINE=sglang ENGINE=vllm+KEEP_SERVING=1 OPTIMIZER=apollo-mini OPTIMIZER_STATE=none CONFIG=qwen3.5-27b
  files: model optimizer checkpoint/before
  metrics: logprob_gap pause_seconds
  checks: finite scoring decoding prefix_cache guard learnt saved_model

bench:
  flags: >
    global-heads scoring plan heal-steps heal-lr train-length quality-rows random-plans prefix-lengths batch-sizes
    baseline fail-on-regression graphs granularity task-rows task-lengths max-drop engine-args
  values: GLOBAL_HEADS=0.25,0.5 PREFIX_LENGTHS=2048,4096+BATCH_SIZES=1,4 SCORING=probe SCORING=gates GRAPHS=0 CONFIG=8k
  negated: graphs
  files: plan-q25.json model-q25 model-q25/plan.json results.jsonl results.csv
  metrics: quality tasks task_accuracy
  checks: gate_dense gate_q25 gate_q25-healed healed_q25 kv_bytes timed baseline served max_drop
  lines:
    results.csv: &results >
      variant prefill_seconds prefill_tokens_per_second first_cached_token_ms decode_tokens_per_second
      prefill_tokens_per_second_spread decode_tokens_per_second_spread persistent_kv_bytes peak_memory_bytes status
      prefill_speedup_vs_dense prefill_speedup_vs_stock decode_speedup_vs_dense decode_speedup_vs_stock
      kv_share_vs_dense kv_share_vs_stock
    results.jsonl: *results

make:
  targets: >
    help qat sft draft live bench eval pipeline llama-cpp lm-eval images test test-integration test-release test-gpu benchmarks
    benchmark-gpu gpu-wheels image upload fetch
    benchmark-qat benchmark-sft benchmark-draft benchmark-live benchmark-bench benchmark-scaling
  variables: GSM8K ALPACA WIKITEXT REPEATS STROP_CACHE
  placement: GPU IMAGE NAMESPACE QUEUE OVERLAY RENDER WAIT
  compose: IMAGE BASE_IMAGE PIP_NO_INDEX DATA_DIR MODEL_CACHE RUN_AS RENDER_GID HF_TOKEN STROP_API_KEY
  pipeline: >
    MODEL DATA EVAL_DATA COLUMNS GPUS DEVICE DTYPE SEED TRUST_REMOTE_CODE OVERWRITE QAT_LAYERS BENCH_DATA SFT_CONFIG
    DRAFT_ROWS MAX_UNUSABLE
  paths: >
    Dockerfile.cuda Dockerfile.rocm docker-compose.yml docker-compose.rocm.yml docker-compose.cpu.yml docker/install.py
    k8s/overlays/nvidia k8s/overlays/amd k8s/overlays/amd-root k8s/nodes/indexed.yaml k8s/site jobs/live/plugin
    benchmarks/memory.py
