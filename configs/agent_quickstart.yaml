# A 135M model learns to answer questions of one or two hops by looking things up. It needs no GPU.
algo: grpo
output_dir: runs/agent_quickstart
max_steps: 8

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:office
  eval_path: builtin:office:test
  max_prompt_tokens: 256
agent:
  environment: rayrl.agents.office:Office
  max_turns: 4
  max_tokens: 160
sampling:
  prompts_per_step: 12
  group_size: 8
  max_new_tokens: 16
  max_staleness: 0
learner:
  updates_per_step: 2
optim:
  lr: 2.0e-5
