"""The contract of every primitive, as tests that any backend can be put through."""
