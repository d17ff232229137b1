"""From logits to text: sampling, stop conditions and the decode loop."""
