# Quantises a 27B model to 3.5 bits a weight on one 80 GB GPU.
#   make qat CONFIG=qwen-27b DATA=data/chats.jsonl
model: Qwen/Qwen3.8-27B
bits: 3.5
max_length: 2048
max_new_tokens: 1024
answer_batch: 16
batch_tokens: 8192
sensitivity_tokens: 65536
block_tokens: 262144
eval_rows: 64
validation_rows: 16
sample_tokens: 128
