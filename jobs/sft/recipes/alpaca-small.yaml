# Teaches a small base model to follow instructions. The data set is CC BY-NC 4.0: for non-commercial use only.
#   make sft CONFIG=alpaca-small
model: HuggingFaceTB/SmolLM2-135M
data: yahma/alpaca-cleaned
template: alpaca
max_length: 512
lr: 3e-4
epochs: 4
batch_size: 16
warmup: 0.1
weight_decay: 0
clip: 1.0
eval_share: 0.01
seed: 42
samples: 32
sample_tokens: 512
