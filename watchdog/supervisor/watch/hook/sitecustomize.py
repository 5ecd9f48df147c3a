"""Runs our hook, and then the `sitecustomize` that this one hides. Any Python can read it, even 2.7."""

import os
import sys

if __name__ == "sitecustomize":
    try:
        if sys.version_info >= (3, 8):  # noqa: UP036
            __import__("stallwatch_hook").install()
    except Exception:
        pass
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", _ours)
