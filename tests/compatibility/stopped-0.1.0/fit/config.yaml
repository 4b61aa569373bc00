steps: 5
epochs: null
out: fit
eval_every: 3
save_every: 0
save_minutes: 15.0
keep_best: null
patience: null
precision: fp32
model: Sequential
parameters: 49
rows: 22
batch_size: 8
seed: 0
max_grad_norm: 0.0
split: passes
optimizer: AdamW
optimizer.lr: 0.001
optimizer.betas:
- 0.9
- 0.999
optimizer.eps: 1.0e-08
optimizer.weight_decay: 0.01
scheduler: StepLR
schedule_every: step
state: []
scheduler.step_size: 2
scheduler.gamma: 0.5
scheduler.base_lrs:
- 0.001
resolved:
  format: 1
  command: fit
  steps: 5
  versions:
    python: 3.11.7
    instep: 0.1.0
    torch: 2.13.0+cpu
