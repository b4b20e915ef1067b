"""GGUF files as transformers models: their header, configuration, tokenizer and weights."""
