"""One codec for each API: from its request to a `Query`, and from deltas to its reply."""
