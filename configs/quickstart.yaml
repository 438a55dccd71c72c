# A 135M model learns short arithmetic. It needs no GPU.
algo: dapo
output_dir: runs/quickstart
max_steps: 2

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:arithmetic
  eval_path: builtin:arithmetic:test
sampling:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 24
  max_staleness: 0  # engine and learner share the cores, so they take turns
learner:
  updates_per_step: 2
optim:
  lr: 3.0e-5
