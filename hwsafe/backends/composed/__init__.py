"""The per-step kernels as ordinary torch operators, for a device that hwsafe has no kernels for.

Native code checks every argument and then calls these, on integer views of the tensors' memory.
Nothing here reads a value from the device, or gives an operator an index that is out of range.
"""
