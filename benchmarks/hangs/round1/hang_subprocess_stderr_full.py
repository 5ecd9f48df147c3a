"""The parent reads only stdout while the converter has filled its stderr pipe."""

import subprocess

p = subprocess.Popen(
    ["sh", "-c", "seq -f 'warning: bad frame %g' 50000 >&2; echo ok"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
)
print("converting", flush=True)
out = p.stdout.read()  # guilty
err = p.stderr.read()
