"""The reward actor and its worker processes."""
