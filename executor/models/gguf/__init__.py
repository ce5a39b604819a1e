"""A GGUF file holds a model's config, tokenizer and weights, under llama.cpp's names."""
