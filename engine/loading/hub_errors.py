"""Turns the hub client's errors into ours, which name the remedy."""

from __future__ import annotations

import errno
from pathlib import Path

from huggingface_hub import constants, errors

from stallwatch.engine.errors import EngineCrashed, EngineError, SetupError
from stallwatch.engine.loading.checkpoint import CONFIG_FILE


def explain(error: BaseException, repo: str, revision: str | None, cache: Path) -> EngineError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    hub = constants.ENDPOINT
    if isinstance(error, errors.HFValidationError):
        return SetupError(f"{repo!r} is neither a folder nor a hub id. Name one, such as org/name.")
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{repo} is gated. Ask for access at {hub}/{repo}, and set HF_TOKEN.")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return not_found(repo, revision)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return SetupError(f"{repo} is not wholly in {cache}. Unset HF_HUB_OFFLINE to download it.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return SetupError(f"Can't write to {cache} ({error.strerror}). Use another --download-dir.")
    remedy = "Check the network, the proxy variables and HF_ENDPOINT, or name a folder that holds the model."
    # By name, because the hub client's HTTP library differs between its versions.
    if type(error).__name__ == "ConnectError":
        return SetupError(f"{repo} is not wholly in {cache}, and {hub} is unreachable ({error}). {remedy}")
    return EngineCrashed(f"The download of {repo} from {hub} failed ({type(error).__name__}: {error}). {remedy}")


def not_found(repo: str, revision: str | None) -> SetupError:
    at = f" at revision {revision}" if revision else ""
    return SetupError(
        f"The model {repo}{at} was not found as a folder, nor with a {CONFIG_FILE} on "
        f"{constants.ENDPOINT}. Check the spelling; for a private model, set HF_TOKEN."
    )
