"""The one reader of data files, for training, evaluation and batches.

``readers`` and ``tables`` turn a file into records, and ``records`` says what a record means.
``documents`` tokenises plain text, and ``writers`` writes a table.
"""
