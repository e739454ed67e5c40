"""The model that is to be converted, as it was published or saved: its weights, its tokenizer and any LoRA adapter."""
