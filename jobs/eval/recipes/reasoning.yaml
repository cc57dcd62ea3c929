# For a model that reasons at length before it answers.
max_new_tokens: 8192
batch_size: 32
