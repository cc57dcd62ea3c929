# Makes all 30 layers of SmolLM2-135M-Instruct ternary on two CPU cores. docs/performance.md has its figures.
#   make qat CONFIG=smollm2-cpu DATA=data/gsm8k_train.jsonl
layers: all
sensitivity_tokens: 6144
block_tokens: 49152
steps: 90
validate_every: 30
validation_rows: 16
recompute: false
built_in_share: 0  # at two bits, a model this small has room for one domain
