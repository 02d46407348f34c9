"""The cases that depend on the Driver: regions, sleep and wake."""
