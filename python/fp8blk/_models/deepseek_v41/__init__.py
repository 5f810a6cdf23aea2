"""DeepSeek V4.1's language model, for as long as transformers has none. Weights have DeepSeek's names."""
