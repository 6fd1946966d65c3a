"""Files from huggingface.co: from the cache if they are there, and else without long retries."""

from contextlib import suppress
from pathlib import Path

from .errors import UserError

# In seconds. Mirrors advise a timeout of years, which overflows in the HTTP library.
_LONGEST_WAIT = 600


def hub_file(repository: str, *names: str, cache_dir: str | None = None) -> Path:
    """The first of the named files that `repository`, as owner/name or owner/name@revision, has."""
    import huggingface_hub as hub
    from huggingface_hub import constants
    from huggingface_hub.errors import EntryNotFoundError

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    repo_id, _, given_revision = repository.partition("@")
    revision = given_revision or None
    try:
        for name in names:
            cached = hub.try_to_load_from_cache(repo_id, name, cache_dir, revision)
            if isinstance(cached, str):
                return Path(cached)
        for name in names:
            with suppress(EntryNotFoundError):
                # This asks once. The download alone would try in silence for most of a minute.
                url = hub.hf_hub_url(repo_id, name, revision=revision)
                hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                return Path(
                    hub.hf_hub_download(repo_id, name, revision=revision, cache_dir=cache_dir)
                )
    except Exception as error:  # the client lets its HTTP library's errors through
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(f"cannot download {repository} ({cause})") from error
    raise UserError(f"cannot download {repository}: it has no {' or '.join(names)}")
