# A drafter for Qwen3-8B on one GPU of 80 GB, from a part of PerfectBlend.
#   make draft CONFIG=qwen3-8b
model: Qwen/Qwen3-8B
data: mlabonne/open-perfectblend
rows: 50000
engine: sglang
concurrency: 128
temperature: 0.8
max_new_tokens: 3072
cache_states: false
method: dflash2
draft_layers: 5
block_size: 16
anchors: 512
gamma: 7
max_length: 3072
epochs: 3
batch_size: 4
lr: 6e-4
eval_every: 2000
eval_rows: 128
eval_tokens: 512
timed_prompts: 8
min_acceptance: 2.5
serve_on: gpu
served_prompts: 32
min_speedup: 1.5
beat_lookup: true
