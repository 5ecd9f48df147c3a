"""A module joins, at import time, a thread that imports the same module."""

import os
import sys
import threading


def register_kernels():
    import plugin_ops  # guilty


def initialise():
    t = threading.Thread(target=register_kernels)
    t.start()
    t.join()  # guilty


with open("plugin_ops.py", "w") as f:
    f.write("import __main__\n__main__.initialise()\n")
sys.path.insert(0, os.getcwd())
print("loading plugins", flush=True)
import plugin_ops
