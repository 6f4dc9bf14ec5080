"""What producers and workers agree on: records, their encodings, key names and the Lua."""
