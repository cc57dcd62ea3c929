# A LoRA adapter over a 27B model in 4 bits, on one GPU of 24 GB. It needs `make bitsandbytes`.
#   make sft CONFIG=qlora-27b DATA=data/chats.jsonl
model: Qwen/Qwen3.5-27B
load_in: 4bit
lora_rank: 8
epochs: 1
batch_size: 16
max_length: 1024
batch_tokens: 1024
recompute: true
eval_share: 0.02
eval_every: 200
# The original and the merged model do not fit the GPU, so each pass of their checks fetches layers from the host.
eval_rows: 100
accuracy_rows: 16
samples: 4
