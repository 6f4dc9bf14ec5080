"""Text in and out: templates, tokenizing and events. No torch."""
