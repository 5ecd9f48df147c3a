"""The wheels for `make gpu`, which installs them without a network. It uses only the standard library.

python benchmarks/gpu/wheels.py download FOLDER [PIP OPTIONS]    needs Python 3.11
python benchmarks/gpu/wheels.py install FOLDER VENV
"""

import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOR_TESTS = ["hypothesis", "jsonschema", "openai", "pytest"]


def download(folder: str, *pip_options: str) -> int:
    """Without torch, whose gigabytes a GPU machine has already, in the build that suits its driver."""
    import tomllib

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    needed = [
        *project["dependencies"],
        *project["optional-dependencies"]["engine"],
        *settings["build-system"]["requires"],
    ]
    names = [each for each in needed if not each.startswith("torch")]
    command = ["download", "--quiet", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt", "--dest", folder]
    return subprocess.call([sys.executable, "-m", "pip", *command, *pip_options, *names, *FOR_TESTS, "pip"])


def install(folder: str, target: str) -> int:
    """The new environment sees this Python's packages behind its own, and changes none of them."""
    if not (pips := sorted(Path(folder).glob("pip-*.whl"))):
        sys.exit(f"{folder} has no wheels. Run `make gpu-wheels` on a machine with a network, and bring that folder.")
    venv.create(target, clear=True, symlinks=True)
    own_folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    (next(Path(target).glob("lib/python*/site-packages")) / "outer.pth").write_text("\n".join(own_folders))
    options = ["--isolated", "install", "-qq", "--no-index", "--find-links", folder, "--disable-pip-version-check"]
    return subprocess.call([f"{target}/bin/python", pips[-1] / "pip", *options, "-e", f"{ROOT}[engine]", *FOR_TESTS])


if __name__ == "__main__":
    sys.exit({"download": download, "install": install}[sys.argv[1]](*sys.argv[2:]))
