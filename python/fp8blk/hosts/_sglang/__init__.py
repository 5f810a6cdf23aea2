"""The SGLang plugin. `needs` says what it asks of SGLang, and `hooks` installs it."""
