# Q25 with healing, up to the whole context of an 8K model. It is sized for a GPU, and takes hours on a CPU.
#   make bench CONFIG=8k DATA=data/book.txt
global_heads: [0.25]
scoring: gates
gate_steps: 120
train_length: 1024
heal_steps: 400
heal_lr: 2e-3
quality_rows: 8
prefix_lengths: [2048, 4096, 8160]
batch_sizes: [1, 4, 8, 16]
decode_steps: 32
warmup: 1
repeats: 3
dtype: bf16
