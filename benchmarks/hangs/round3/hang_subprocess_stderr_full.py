"""A converter's stdout is read to the end while its warnings fill the unread stderr pipe."""

import subprocess

command = ["sh", "-c", "seq -f 'warning: bad frame %g' 50000 >&2; echo converted"]
child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)  # guilty
print("converting", flush=True)
output = child.stdout.read()  # guilty
child.wait()
