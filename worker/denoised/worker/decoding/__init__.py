"""What to feed and what to keep: strategies, unmask rules and sampling."""
