"""The parts of `math_answer`: `finding` takes the answers out of a text, and `equality` compares them."""
