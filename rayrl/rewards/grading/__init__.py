"""The parts of `math_answer`: `extraction` takes the answers out of a text, and `equality` compares them."""
