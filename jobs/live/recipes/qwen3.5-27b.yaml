# Qwen3.5-27B inside vLLM, on one GPU of 180 GB or more.
#   make live CONFIG=qwen3.5-27b DATA=data/examples.jsonl EVAL_DATA=data/guard.jsonl KEEP_SERVING=1
# The engine takes 40% of the GPU: 54 GB of weights, and its cache. The trainer adds 54 GB of gradients, 11 GB of
# optimiser state, and 17 MB for each token of the longest continuation.
# The run folder needs 200 GB.
model: Qwen/Qwen3.5-27B
engine: vllm
engine_args: --max-model-len 16384
rank: 256
lr: 1e-5
epochs: 1
batch_size: 4
max_length: 8192
eval_rows: 32
max_regression: 0.05
save_minutes: 15
