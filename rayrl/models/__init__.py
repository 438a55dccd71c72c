"""A model's source and tokenizer: one answer for data, engines, learners and export."""
