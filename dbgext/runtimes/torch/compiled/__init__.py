"""What torch.compile generates, for every recorder of PyTorch.

Inductor turns a graph into a Python module, whose lines call generated kernels and library operators.
`wrapper.py` reads that module, with `kernels.py` and `pointers.py` for the kernels that it defines.
`graph.py` reads the graph, whose lines `places.py` finds in the program.
`lineage.py` joins the two, and `launches.py` tells a recorder what the line that a thread is running does.
"""
