"""From each kind of `config.json` to the options of our transformer."""
