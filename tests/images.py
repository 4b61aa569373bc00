"""Tiny random models that see images, rows with images, and transformers' own way from a row to their inputs."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import ARCHITECTURES, HYBRIDS, POSITIONS, tiny_model, tiny_tokenizer, write_rows

_TEXT = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "eos_token_id": 0}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": POSITIONS}
_TEXT |= {"bos_token_id": None, "pad_token_id": None}
_PATCHES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES |= {"image_size": 16, "patch_size": 4}
_QWEN_TEXT = {**_TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]}}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "num_heads": 2, "patch_size": 4}
_QWEN_OUT = {**_QWEN_TOWER, "intermediate_size": 16, "out_hidden_size": 32}
_QWEN_IDS = {"image_token_id": 260, "vision_start_token_id": 261, "vision_end_token_id": 262, "video_token_id": 263}
_ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


def _qwen3_5(config, text):
    text = text.to_dict() | _TEXT
    text["rope_parameters"] = _QWEN_TEXT["rope_parameters"] | {"partial_rotary_factor": 0.5}
    return config(text_config=text, vision_config=_QWEN_OUT, **_QWEN_IDS)


CONFIGS = {
    "idefics3": lambda: transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"}, vision_config=_PATCHES, image_token_id=260, pad_token_id=2
    ),
    "qwen2_5_vl": lambda: transformers.Qwen2_5_VLConfig(
        text_config=_QWEN_TEXT, vision_config=_QWEN_OUT | {"window_size": 16, "fullatt_block_indexes": [1]}, **_QWEN_IDS
    ),
    "qwen3_vl": lambda: transformers.Qwen3VLConfig(
        text_config=_QWEN_TEXT | {"head_dim": 8},
        vision_config=_QWEN_OUT | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        **_QWEN_IDS,
    ),
    # Its window is shorter than an image, so that the two masks meet.
    "gemma3": lambda: transformers.Gemma3Config(
        text_config=ARCHITECTURES["gemma3"]().text_config.to_dict() | _TEXT,
        vision_config=_PATCHES | {"vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=260,
    ),
    "smolvlm": lambda: transformers.SmolVLMConfig(
        text_config=_TEXT | {"model_type": "llama"}, vision_config=_PATCHES, image_token_id=260, pad_token_id=2
    ),
    "qwen2_vl": lambda: transformers.Qwen2VLConfig(
        text_config=_QWEN_TEXT, vision_config=_QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}, **_QWEN_IDS
    ),
    "qwen3_5": lambda: _qwen3_5(transformers.Qwen3_5Config, ARCHITECTURES["qwen3_5"]()),
    "qwen3_5_moe": lambda: _qwen3_5(transformers.Qwen3_5MoeConfig, HYBRIDS["qwen3_5_moe"]()),
    "qwen3_vl_moe": lambda: transformers.Qwen3VLMoeConfig(
        text_config=_QWEN_TEXT
        | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        vision_config=_QWEN_OUT | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        **_QWEN_IDS,
    ),
}


def _template(image):
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def save_vision_model(folder, family="idefics3"):
    transformers.logging.disable_progress_bar()
    tiny_model(config=CONFIGS[family](), auto=transformers.AutoModelForImageTextToText).save_pretrained(folder)
    named, outer = {}, {}
    if family.startswith("qwen"):
        tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
        written = "<|vision_start|><|image_pad|><|vision_end|>"
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=16**2, max_pixels=40**2)
    elif family == "gemma3":
        tokens, written = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"], "<start_of_image>"
        named = dict(zip(("image_token", "boi_token", "eoi_token"), tokens, strict=True))
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        outer = {"processor_class": "Gemma3Processor", "image_seq_length": 16}
    else:
        tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_ROWS_AND_COLUMNS]
        written = "<image>"
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        outer = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
    tokenizer = tiny_tokenizer(_template(written))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    settings = Path(folder, "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | named))
    if outer:
        Path(folder, "processor_config.json").write_text(json.dumps(outer))
    return str(folder)


def picture(seed, size=None):
    random = np.random.RandomState(seed)
    width, height = size or random.randint(12, 48, 2)
    return Image.fromarray(random.randint(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def asking(*parts):
    """A user's turn. A part is a text, or the number of a `picture`."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": f"{p}.png"} for p in parts
    ]
    return {"role": "user", "content": content}


def reply(text):
    return {"role": "assistant", "content": text}


def write_with_images(path, rows, pictures=40):
    for number in range(pictures):
        picture(number).save(path.with_name(f"{number}.png"))
    return write_rows(path, rows)


def own_inputs(folder, messages, *, prompt=False):
    """What transformers' processor makes of a conversation whose images are numbered `picture`s."""
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    pictures = [picture(int(Path(part["image"]).stem)) for part in parts if part["type"] == "image"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    if not pictures:
        return {"input_ids": tokenizer(text, return_tensors="pt").input_ids}
    if "<|image_pad|>" not in text:
        inputs = transformers.AutoProcessor.from_pretrained(folder)(text=[text], images=[pictures], return_tensors="pt")
        return {name: each for name, each in inputs.items() if name != "attention_mask"}
    # Qwen's whole processor holds one for videos, which needs torchvision.
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    first, *others = text.split("<|image_pad|>")
    runs = ("<|image_pad|>" * int(grid.prod() // 4) for grid in inputs["image_grid_thw"])
    ids = torch.tensor([tokenizer.encode(first + "".join(map(str.__add__, runs, others)))])
    return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == _QWEN_IDS["image_token_id"]).int()}


def own_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


def own_loss(model, folder, messages):
    """The summed loss of a conversation's last reply, and its number of tokens."""
    inputs, start = own_inputs(folder, messages), own_inputs(folder, messages[:-1], prompt=True)["input_ids"].shape[1]
    targets = inputs["input_ids"][0, start:-1]  # a line break follows the end token
    logits = model(**inputs).logits[0, start - 1 : -2]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets)
