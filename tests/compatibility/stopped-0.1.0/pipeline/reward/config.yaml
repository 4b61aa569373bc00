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
out: pipeline/reward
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
model: pipeline/sft
data:
- pipeline/data/reward.jsonl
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
margin: 0.0
centring: 0.01
resolved:
  format: 1
  command: reward
  steps: 2
  origin:
    run: null
    step: 0
    rows_seen: 0
  contents:
    model: 99f0a49798663749deca56a5eeb7b540dad1d19b2063a03f857de3a25d24ce47
    data: 351b61714c17022ca75dbd27c1eb4cfa53ab56c75172fd98d137928561815109
    eval_data: 235f44532984b31ffe55d3479c823e268468787b3cb9e1423f5801600d55c8de
    chat_template: 7832b153ff3a4b447fe79d135e1f4c2e8d7d8050ee4e295f1bf4358c5290b7f6
  model: /tmp/stopped-0.1.0/pipeline/sft/model
  revision: null
  head: score
  rows: d3a10e4e215a5c980444dfd9949167b293402f855e2496553074b0e9939b0b30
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
  pad_token_id: 1
  precision: fp32
