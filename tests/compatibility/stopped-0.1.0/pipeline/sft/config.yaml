lora_rank: null
lora_alpha: null
lora_targets: []
quantize: null
merge: true
device: auto
processes: null
precision: fp32
strategy: auto
offload: null
activation_checkpointing: null
micro_tokens: null
max_memory: null
max_restarts: 0
timeout: 1800
profile: false
out: pipeline/sft
eval_every: 100
save_every: 0
save_minutes: 15
keep_checkpoints: 2
keep_best: null
patience: null
log_to: []
from: null
steps: 2
epochs: null
batch_size: 4
lr: 0.002
schedule: cosine
warmup: 0.05
betas:
- 0.9
- 0.95
weight_decay: 0.0
max_grad_norm: 1.0
seed: 0
model: base
data:
- pipeline/data/sft.jsonl
mix: []
eval_data:
- pipeline/data/held-out.jsonl
eval_share: 0
columns: {}
text_rows: line
skip_bad_rows: false
train_on: assistant
max_length: 512
overlong: cut
system_prompt: null
chat_template: null
template_args: {}
add_tokens: []
eos_token: null
resolved:
  format: 1
  command: sft
  steps: 2
  origin:
    run: null
    step: 0
    rows_seen: 0
  contents:
    model: 98acec999b46d916246a56b8324d0ab932410d6cb58225dcf52441a9149224a4
    data: c6b5d5326a2caa481faea7d3ad12f5a0eac6960cd41efb61ee5ab00ab9e74b9c
    eval_data: 235f44532984b31ffe55d3479c823e268468787b3cb9e1423f5801600d55c8de
    chat_template: 7832b153ff3a4b447fe79d135e1f4c2e8d7d8050ee4e295f1bf4358c5290b7f6
  model: /tmp/stopped-0.1.0/base
  revision: null
  head: lm
  rows: 20fb2091218b358ba49917888efcd1eb43211e25491256ce454891e7cdd9c15f
  date: '2026-12-29'
  stop_ids:
  - 0
  vocabulary: 0
  trained_tokens: []
  versions:
    python: 3.11.7
    instep: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
  precision: fp32
