# A 256M vision-language model learns to count shapes in images. It needs no GPU.
algo: dapo
output_dir: runs/counting
max_steps: 8

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  vision_tower: frozen
data:
  path: builtin:counting
  eval_path: builtin:counting:test
  max_prompt_tokens: 128
  image_processor_kwargs:
    do_image_splitting: false  # one tile of 64 tokens for each image, in place of 17
sampling:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 12
  mode: "off"
  max_staleness: 0
learner:
  updates_per_step: 2
optim:
  lr: 2.0e-5
