"""The gateway: HTTP and gRPC APIs in front of the queue. It keeps no state, and needs no torch.

`app.py` builds the HTTP application, and `run.py` serves it. Each API (`openai/`, `responses/`,
`batches/`, `tgis/`, `diffulex.py`, `playground.py`) converts a request to jobs, and their events to
its own responses. `registry.py` finds a model's queue, and `core.py` runs the jobs. `web/` holds
what the routes share. `auth.py` and `tenants.py` say who may do what, and `webhooks.py` posts
endings.

It may import the client, the store, the tokenizer, the runtime and the protocol, but never the
worker or the CLI.
"""
