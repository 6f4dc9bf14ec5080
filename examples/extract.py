"""Structured extraction: the output is held to a pydantic model's schema as it is written.

python examples/extract.py "Three blue mugs, please, by express."
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from denoised.client import Client


class Order(BaseModel):
    # Bounds keep even a weak model from writing on until max_tokens.
    item: str = Field(max_length=30)
    quantity: int = Field(ge=1, le=999)
    shipping: Literal["standard", "express"]


text = sys.argv[1] if len(sys.argv) > 1 else "Please send me 3 blue mugs, by express shipping."
task = f"Give the item, quantity and shipping of this order as JSON.\n\n{text}"

with Client() as client:
    job = client.submit(
        [{"role": "user", "content": task}], response_model=Order, temperature=0, max_tokens=400
    )
    print(repr(job.result(timeout=120).parsed))
