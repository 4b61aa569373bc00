device: cpu
processes: null
precision: fp32
strategy: auto
micro_tokens: null
max_memory: null
max_restarts: 0
timeout: 1800
profile: false
out: run
eval_every: 2
save_every: 0
save_minutes: 15
keep_checkpoints: 1
keep_best: eval_loss
patience: null
from: null
steps: 7
epochs: null
batch_size: 5
lr: 0.01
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
- rows.jsonl
mix: []
eval_data: []
eval_share: 0.25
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
  steps: 7
  origin:
    run: null
    step: 0
    rows_seen: 0
  contents:
    model: 98acec999b46d916246a56b8324d0ab932410d6cb58225dcf52441a9149224a4
    data: 9d88504ecae0b8a1c4220eed51dc4b7371448bf2568ada448bdd60bdf59eddc6
    eval_data: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
    chat_template: 7832b153ff3a4b447fe79d135e1f4c2e8d7d8050ee4e295f1bf4358c5290b7f6
  model: /tmp/format-1/base
  revision: null
  rows: 6c0399311fdddc48d65a5360abe0b1f3856ceb18f95f13292d9f57cc30d82060
  date: '2026-12-25'
  stop_ids:
  - 0
  vocabulary: 0
  versions:
    python: 3.11.7
    instep: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
  precision: fp32
