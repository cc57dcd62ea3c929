model: HuggingFaceTB/SmolLM2-135M-Instruct
data: docs/walkthrough/home.jsonl
out: runs/home
steps:
  - sft: {template: tools, lr: 2e-4, epochs: 2, eval_share: 0.2, sample_tokens: 48}
  - qat: {format: q4_k_m, block_tokens: 6144, sensitivity_tokens: 2048, other_rows: 1}
  - eval: {max_new_tokens: 64}
