"""Image files, and a tiny DiffusionGemma that reads them, with transformers as its oracle."""

import base64
import io
import json

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.image_utils import load_image

from tests.support import oracles, tiny_models

BEGIN, PLACEHOLDER, END = "<|image>", "<|image|>", "<image|>"
# Like Gemma's own, it writes no images of a system message.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' and message.role != 'system' %}<|image|>{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROCESSOR = {"patch_size": 2, "max_soft_tokens": 140}


def picture(seed, size=(90, 60), mode="RGB"):
    """Smooth blobs of colour, which survive resizing."""
    values = np.random.default_rng(seed).integers(0, 256, (6, 6, len(mode)), np.uint8)
    return Image.frombytes(mode, (6, 6), values.tobytes()).resize(size, Image.Resampling.BILINEAR)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def said(*parts, role="user", **fields):
    """A message of these texts and image files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str) and not part.startswith(("data:", "http:"))
        else {"type": "image_url", "image_url": {"url": part, **fields}}
        for part in parts
    ]
    return {"role": role, "content": content}


class Oracle:
    """Saves the model in `folder`. Its images are far longer than its sliding window."""

    def __init__(self, folder, bidirectional="vision"):
        self.folder, self.tokenizer = folder, tiny_models.byte_level_tokenizer()
        self.tokenizer.add_special_tokens([BEGIN, PLACEHOLDER, END])
        begin, self.placeholder, end = map(self.tokenizer.token_to_id, (BEGIN, PLACEHOLDER, END))
        text = {"vocab_size": end + 1, "max_position_embeddings": 1024, "eos_token_id": 2}
        self.model = oracles.gemma(
            folder,
            text=text | {"use_bidirectional_attention": bidirectional},
            vision={"patch_size": 2, "position_embedding_size": 420, "standardize": True},
            boi_token_id=begin,
            image_token_id=self.placeholder,
            eoi_token_id=end,
        )
        self.processor = hf.Gemma4ImageProcessorPil(**PROCESSOR)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        files = {
            "processor_config.json": {"image_processor": self.processor.to_dict()},
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": tiny_models.TURN_END,
                "chat_template": TEMPLATE,
            },
        }
        for name, values in files.items():
            (folder / name).write_text(json.dumps(values))

    def processed(self, *files, **options):
        # `load_image` applies the EXIF rotation, but would drop the alpha channel.
        opened = [Image.open(io.BytesIO(data)) for data in files]
        images = [each if each.has_transparency_data else load_image(each) for each in opened]
        return self.processor(images, return_tensors="pt", **options)

    def inputs(self, *parts):
        """The model's inputs for one user message of these texts and image files."""
        images = self.processed(*(part for part in parts if isinstance(part, bytes)))
        counts = iter(images.pop("num_soft_tokens_per_image"))
        text = "".join(
            part if isinstance(part, str) else BEGIN + PLACEHOLDER * int(next(counts)) + END
            for part in parts
        )
        chat = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        ids = torch.tensor([self.tokenizer.encode(chat).ids])
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.placeholder).long(), **images}
