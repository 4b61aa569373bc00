lora_rank: 2
lora_alpha: 4.0
lora_targets: []
quantize: null
merge: false
device: cpu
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
out: grpo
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
batch_size: 8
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
reward:
- regex:[a-m]
reward_weights: []
reward_timeout: 30.0
reward_workers: 1
reward_retries: 4
minibatches: 1
max_new_tokens: 6
temperature: 1.0
top_k: 0
top_p: 1.0
log_kl: false
eval_replies: null
group_size: 4
grpo_epochs: 1
scale_advantages: true
clip_low: 0.2
clip_high: 0.28
kl_weight: 0.1
mask_unended: false
resolved:
  format: 1
  command: grpo
  steps: 2
  origin:
    run: null
    step: 0
    rows_seen: 0
  contents:
    model: 98acec999b46d916246a56b8324d0ab932410d6cb58225dcf52441a9149224a4
    data: 9d88504ecae0b8a1c4220eed51dc4b7371448bf2568ada448bdd60bdf59eddc6
    eval_data: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
    chat_template: 7832b153ff3a4b447fe79d135e1f4c2e8d7d8050ee4e295f1bf4358c5290b7f6
    reward: b2d82697c39db85a9ed35b12d26a20d8391b1ad943287a6959a0ba8988a6bbfe
  rows: 69e2c1cd1f50b56d969584c2a3a07d298dd66530a458a2722a5d4b8a5c6caecf
  precision: fp32
  versions:
    python: 3.11.7
    instep: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
  model: /tmp/stopped-grpo-2/base
  revision: null
  head: lm
  date: '2026-12-29'
  stop_ids:
  - 0
  vocabulary: 0
  trained_tokens: []
  pad_token_id: null
  model_files:
  - fingerprint: 98acec999b46d916246a56b8324d0ab932410d6cb58225dcf52441a9149224a4
    files:
      chat_template.jinja: 2c4d8215518c7531
      config.json: 195d62a509da72f2
      generation_config.json: 19e56df74fe10256
      model.safetensors: 62cf042f4a1861ad
      tokenizer.json: fc23059682d5bb25
      tokenizer_config.json: 701fe69a33263c75
