"""OpenAI's Files and Batch APIs, on the library `denoised.batch`.

The records of files and batches are in Redis (`store/files.py`), and their bytes are at an fsspec
URL (`storage.py`). `files.py` keeps the two in step, and `serving.py` has the routes. In every
gateway, `scheduler.py` takes the batches that no gateway holds, and `run.py` carries one out.
`lines.py` reads and answers one line, for `denoised batch` too.

It imports the gateway's core, `web/`, `openai/` and `responses/`.
"""
