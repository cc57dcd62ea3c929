# A drafter for Kimi K2 on eight MI300X, from PerfectBlend.
#   make draft CONFIG=kimi-k2-8xmi300x RUNNER=docker GPU=amd
# On Kubernetes it needs a claim of 1500Gi.
# The hidden states would fill hundreds of terabytes, so SGLang stays up beside the trainer and computes them each time.
# That leaves the trainer 29 GB of each GPU. SGLang sends them as JSON, up to 3 GB a row, which bounds the speed: time a
# run with ROWS=1000 first. Evaluation would load the target in transformers, which takes 277 GB of each GPU, so the run
# ends with an unevaluated checkpoint/drafter.
model: moonshotai/Kimi-K2-Instruct
trust_remote_code: true
data: mlabonne/open-perfectblend
stages: [prepare, regenerate, train]
engine: sglang
tp: 8
engine_args: --mem-fraction-static 0.85
start_minutes: 90
request_minutes: 60
concurrency: 128
temperature: 0.8
max_new_tokens: 4096
states_from: sglang
cache_states: false
draft_layers: 6
block_size: 16
anchors: 512
gamma: 7
max_length: 3072
epochs: 6
gpus: 8
sharding: fsdp
recompute: true
batch_tokens: 8192
batch_size: 16  # 2 on each GPU
lr: 6e-4
warmup: 0.04
clip: 1.0
save_every: 1000
eval_every: 5000
eval_rows: 128
