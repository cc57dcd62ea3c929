# A drafter for SmolLM2-135M-Instruct on two CPU cores. docs/performance.md has its figures on GSM8K's questions.
#   make draft CONFIG=smollm2-cpu DATA=data/gsm8k_train.jsonl
rows: 2000
concurrency: 64
max_new_tokens: 96
taps: [1, 10, 17, 23, 28]
