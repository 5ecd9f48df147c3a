"""A batch client honours a 100 s Retry-After before going on."""

import time

retry_after = 100
print(f"rate limited, resuming in {retry_after} s", flush=True)
time.sleep(retry_after)
print("resumed")
