"""What workers send to each other: collectives, top-k selection and wire formats.

These words are used throughout:

- Workers hold the same parameters, and each computes a gradient from a different part of the batch.
  Shards hold different parts of one array.
- A bucket is a group of leaves that are laid end to end, so that one collective sends them all.
- A wire format says how the entries that a worker sends are packed into a message.
- A word is a uint32. A packed mask stores 32 booleans in each word.
"""
