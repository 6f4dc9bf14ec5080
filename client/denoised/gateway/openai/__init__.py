"""OpenAI's models, chat and completions, with the extensions of Dynamo, vLLM and Mercury."""
