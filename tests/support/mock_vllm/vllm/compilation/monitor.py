import contextlib


@contextlib.contextmanager
def monitor_torch_compile():
    with contextlib.suppress(KeyError):
        yield "value"
