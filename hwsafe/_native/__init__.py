"""The compiled modules, one for each vendor. They all have the interface of csrc/bindings."""
