"""The OpenAI, Diffulex and TGIS APIs in front of the queue. No state, and no torch."""
