"""Loading a model, its LoRA adapter, and exporting them."""
