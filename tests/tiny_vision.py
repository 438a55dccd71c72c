"""Tiny random vision-language models with their processors, and images for them."""

import io
from importlib.util import find_spec

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import DELTA, SHAPE, VOCAB_SIZE, tiny_tokenizer

# As SmolVLM's, it takes only lists of parts, and writes a turn that begins with an image differently.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ ':' if m.content[0].type == 'image' else '' }}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE_ID = 266

TEXT = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
SIGLIP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
SIGLIP |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.05}
QWEN = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128, "patch_size": 4}
QWEN |= {"initializer_range": 0.05}
QWEN3 = QWEN | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}
MIXED = {"rope_parameters": ROPE | {"mrope_interleaved": True}}
HYBRID = DELTA | {"rope_parameters": MIXED["rope_parameters"] | {"partial_rotary_factor": 1.0}}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # which vLLM's kernel needs
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {  # the text's shape, and the tower's
    "idefics3": (SHAPE | {"model_type": "llama"}, SIGLIP),
    "qwen2_vl": (
        SHAPE | {"rope_parameters": ROPE},
        {"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 1, "patch_size": 4},
    ),
    "qwen2_5_vl": (SHAPE | {"rope_parameters": ROPE}, QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (SHAPE | MIXED, QWEN3),
    "qwen3_vl_moe": (SHAPE | MIXED | EXPERTS, QWEN3),
    "qwen3_5": (HYBRID, QWEN | {"num_position_embeddings": 16}),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}, QWEN | {"num_position_embeddings": 16}),
    "gemma3": (SHAPE | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, SIGLIP),
}

HAS_TORCHVISION = bool(find_spec("torchvision"))
QWEN_PROCESSORS = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3": "Qwen3VLProcessor"}
if not HAS_TORCHVISION:  # which only their part for videos needs
    for name in QWEN_PROCESSORS.values():
        getattr(transformers, name).get_attributes = classmethod(lambda cls: ["image_processor", "tokenizer"])


def save_tiny_vlm(folder, family="idefics3", seed=0):
    is_qwen = family.startswith("qwen")
    tokenizer = tiny_tokenizer(tokens := QWEN_TOKENS if is_qwen else SMOL_TOKENS)
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>")
    ids = {"image_token_id": IMAGE_ID}
    if is_qwen:
        ids |= {f"{name}_token_id": IMAGE_ID + i for i, name in enumerate(("video", "vision_start", "vision_end"), 1)}
        image_processor = transformers.Qwen2VLImageProcessor(
            patch_size=4, size={"shortest_edge": 256, "longest_edge": 1024}
        )
        kind = "Qwen3VLVideoProcessor" if "qwen3" in family else "Qwen2VLVideoProcessor"
        videos = getattr(transformers, kind)(patch_size=4) if HAS_TORCHVISION else None
        cls = getattr(transformers, QWEN_PROCESSORS.get(family, QWEN_PROCESSORS["qwen3"]))
        cls(image_processor, tokenizer, videos, chat_template=template).save_pretrained(folder)
    elif family == "idefics3":
        ids |= {"scale_factor": 2, "pad_token_id": 0}
        image_processor = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        transformers.Idefics3Processor(image_processor, tokenizer, 4, chat_template=template).save_pretrained(folder)
    else:
        ids = {"image_token_index": IMAGE_ID, "mm_tokens_per_image": 4}
        tokenizer.save_pretrained(folder)
    text, tower = FAMILIES[family]
    config = AutoConfig.for_model(family, text_config=text | TEXT, vision_config=dict(tower), **ids)
    torch.manual_seed(seed)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def random_image(seed, size=(40, 24)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)).resize(size)


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turn(role, *items):
    parts = ({"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in items)
    return {"role": role, "content": list(parts)}


def plain_vlm(folder, dtype=torch.float32):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, **options).eval()


def reply_logprobs(model, processor, messages):
    """Of the assistant's tokens, by transformers alone."""
    images = [part["image"] for m in messages for part in m["content"] if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, chat_template=processor.chat_template, tokenize=False)
    inputs = processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    ids, is_reply, trained = inputs["input_ids"][0], False, []
    for id in ids.tolist():
        trained.append(is_reply)
        is_reply = id == 5 or (is_reply and id != 2)
    logprobs = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(trained[1:])]


@torch.no_grad()
def sampled_logprobs(model, processor, token_ids, images):
    """Of `token_ids[1:]`, whose image tokens are expanded."""
    ids, inputs = torch.tensor([token_ids]), {}
    if images:
        pixels = [PIL.Image.open(io.BytesIO(image.data)) for image in images]
        inputs = dict(processor.image_processor([pixels], return_tensors="pt"))
        inputs |= {"mm_token_type_ids": (ids == IMAGE_ID).int()} if "image_grid_thw" in inputs else {}
    return model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()
