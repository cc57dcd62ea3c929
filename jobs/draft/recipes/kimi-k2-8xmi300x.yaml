# A drafter for Kimi K2.6 on eight MI300X, from a part of PerfectBlend.
#   make draft CONFIG=kimi-k2-8xmi300x RUNNER=docker GPU=amd
# On Kubernetes it needs a claim of 1500Gi. If the model has a drafter already, add INIT_DRAFTER= and fewer ROWS.
# The hidden states would fill tens of terabytes, so SGLang stays up beside the trainer and computes them each time.
# That leaves the trainer 38 GB of each GPU. transformers never loads the target: SGLang alone evaluates the drafter.
model: moonshotai/Kimi-K2.6
trust_remote_code: true  # for its tokenizer
data: mlabonne/open-perfectblend
rows: 100000
engine: sglang
tp: 8
engine_args: --mem-fraction-static 0.8
start_minutes: 90
request_minutes: 60
concurrency: 128
temperature: 0.8
max_new_tokens: 4096  # it reasons first, and the drafter must learn that too
states_from: sglang
cache_states: false
method: dflash2
draft_layers: 6
block_size: 16
anchors: 512
gamma: 7
max_length: 5120
epochs: 3
gpus: 8
sharding: fsdp
recompute: true
batch_tokens: 8192
batch_size: 16  # 2 on each GPU
lr: 6e-4
save_every: 1000
eval_every: 5000
eval_rows: 32
eval_tokens: 1024
timed_prompts: 4
load_target: false
serve_with: sglang
serve_on: gpu
serve_args: --mem-fraction-static 0.85
min_speedup: 1.5
beat_lookup: true
