lora_rank: null
lora_alpha: null
lora_targets: []
quantize: null
merge: true
device: auto
processes: null
precision: fp32
strategy: shard
offload: null
activation_checkpointing: null
micro_tokens: null
max_memory: null
max_restarts: 0
timeout: 1800
profile: false
out: run
eval_every: 100
save_every: 0
save_minutes: 15
keep_checkpoints: 2
keep_best: null
patience: null
log_to: []
from: null
steps: 5
epochs: null
batch_size: 4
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
encoding: null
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
optimizer: adamw-8bit
resolved:
  format: 1
  command: sft
  steps: 5
  origin:
    run: null
    step: 0
    rows_seen: 0
  contents:
    model: 722ea5cc860993159c8ef99694e4e74f703b587a6a6e1ef8ae8caebbebca8640
    data: 3ad4ddbbdb0f77127faaf4ac80f20eec01983ddd78f12578d6ec265d18fc4ed9
    eval_data: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
    chat_template: 7832b153ff3a4b447fe79d135e1f4c2e8d7d8050ee4e295f1bf4358c5290b7f6
  rows: d28073d6baaa15d081fedd0906f97a7380b61e19ba1a732d3b998a66c9b61eea
  precision: fp32
  versions:
    python: 3.11.7
    instep: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
  model: /tmp/adamw-8bit-1/base
  revision: null
  head: lm
  date: '2026-12-29'
  stop_ids:
  - 0
  vocabulary: 0
  trained_tokens: []
  pad_token_id: null
  model_files:
  - fingerprint: 722ea5cc860993159c8ef99694e4e74f703b587a6a6e1ef8ae8caebbebca8640
    files:
      chat_template.jinja: 2c4d8215518c7531
      config.json: 4323a35969005e49
      generation_config.json: 19e56df74fe10256
      model.safetensors: 0caaa7ee5dfc3f7f
      tokenizer.json: fc23059682d5bb25
      tokenizer_config.json: 701fe69a33263c75
