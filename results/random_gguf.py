"""Write a catalogue model's shape as a Q8_0 GGUF file of seeded random weights, for timing.

python results/random_gguf.py NAME
"""

import sys
from pathlib import Path

from harness.formats.gguf_writer import write_gguf
from harness.formats.seeded import RANDOM_TAG, seeded_checkpoint
from harness.ports.fixtures import labelled_vocabulary
from harness.sources import load_catalogue

entry = load_catalogue().find(sys.argv[1])
vocabulary = labelled_vocabulary(entry.config.vocab_size, {})
path, tags = Path(f"{entry.name}-random-q8_0.gguf"), {"general.tags": [RANDOM_TAG]}
write_gguf(path, seeded_checkpoint(entry.config), "q8_0", vocabulary, extra_metadata=tags)
