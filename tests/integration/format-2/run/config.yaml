algo: dapo
output_dir: /FOLDER/run
seed: 0
max_steps: null
max_epochs: null
deterministic: false
model:
  name: /FOLDER/model
  dtype: float32
  revision: null
  trust_remote_code: false
data:
  path:
  - train.jsonl
  eval_path: []
  weights: []
  holdout: 0.0
  streaming: false
  shuffle: true
  shuffle_buffer: 1000
  max_prompt_tokens: 64
  max_tokens: 1024
  max_row_chars: 10000000
  encoding: utf-8
  prompt_column: null
  answer_column: null
  response_column: null
  chosen_column: null
  rejected_column: null
  system_prompt: null
  prompt_template: null
  chat_template: null
  chat_template_kwargs: {}
reward:
  functions:
  - reward.py:reward
  weights: []
  shaping: []
  kwargs: {}
  sources: {}
  overlong_buffer: 0
  missing_eos_penalty: 0.0
  timeout: 10.0
  max_memory_gb: 4.0
  max_failures: 32
  num_actors: 1
  num_workers: null
  max_concurrent: 16
  max_requests: null
  spread: false
  use_gpu: null
  format_pattern: null
  length_target: 0
  model: null
  model_label: null
  model_input: conversation
  batch_size: 16
  trust_remote_code: false
  url: null
  api_key_env: null
  request_timeout: 180.0
  retries: 2
  judge: null
  judge_model: null
  judge_url: null
  judge_api_key_env: null
  judge_question: Which response is more correct and more helpful?
sampling:
  mode: oversample
  prompts_per_step: 2
  group_size: 3
  max_group_size: null
  group_size_every: 10
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
  max_staleness: 3
  probe_size: 0
  max_attempts: 1
  skip_after: 0
  skip_return_chance: 0.25
  min_keep_rate: 0.02
  prompts_per_round: null
  max_rounds: 10
  max_groups_per_engine: null
rollout:
  engine: transformers
  num_actors: null
  tensor_parallel: 1
  dtype: auto
  gpu_memory_utilization: null
  max_logprob_gap: null
  engine_kwargs: {}
learner:
  backend: deepspeed
  zero_stage: 2
  offload_optimizer: false
  offload_parameters: false
  deepspeed_config: null
  gradient_checkpointing: false
  num_actors: null
  micro_batch_tokens: null
  updates_per_step: 1
  passes_per_step: 1
  shuffle: true
loss:
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: null
  cispo_cap: 5.0
  normalizer: tokens
  importance_cap: 2.0
  mask_truncated: false
  entropy_coeff: 0.0
  kl_coeff: 0.05
  kl_estimator: ratio_k3
  kl_target: 0.01
  dpo_beta: 0.1
  dpo_loss: sigmoid
  label_smoothing: 0.0
optim:
  name: adamw
  lr: 0.01
  schedule: constant
  min_lr_ratio: 0.0
  warmup_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
lora:
  rank: 0
  alpha: 32.0
  quantize: false
  target_modules: []
  export: adapter
checkpoint:
  every: 50
  every_minutes: 0.0
  keep: 2
  snapshot_every: 0
eval:
  every: 0
  before: true
  samples: 1
  temperature: null
  top_p: null
  max_new_tokens: null
  max_prompts: null
  keep_best: false
log:
  every: 1
  groups_per_step: 2
  wandb_project: null
hub:
  repo: null
  private: true
cluster:
  device: auto
  colocate: null
  threads: 1
  rollout_labels: {}
  learner_labels: {}
  dashboard: false
  wait_for_resources: 20.0
  max_restarts: 3
  health_timeout: 120.0
  sync_timeout: 900.0
  timeout: 3600.0
