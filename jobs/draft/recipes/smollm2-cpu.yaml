# A drafter for SmolLM2-135M-Instruct on two CPU cores. docs/performance.md has its figures on GSM8K's questions.
#   make draft CONFIG=smollm2-cpu DATA=data/gsm8k_train.jsonl
rows: 2000
max_new_tokens: 96
method: dflash2
distil: 0.5
taps: [1, 10, 17, 23, 28]
draft_mlp: 1024
block_size: 8
anchors: 64
half_blocks: 0.67
softmax_tokens: 1024
epochs: 5
batch_size: 4
lr: 1.5e-3
eval_tokens: 96
timed_prompts: 4
min_acceptance: 2
served_prompts: 24
