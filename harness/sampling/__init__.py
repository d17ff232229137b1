"""From logits to a token: probabilities, random numbers and the draw."""
