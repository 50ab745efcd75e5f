"""Finding the files that a stock model was loaded from. They are on this machine, so no token or network is needed."""

from pathlib import Path
from typing import Any

from huggingface_hub import CacheNotFound, scan_cache_dir


def folders(config: Any) -> list[Path]:
    """One for each set of weights that it may have been. transformers 5.27 keeps no record of the revision."""
    name, commit = str(config._name_or_path), getattr(config, "_commit_hash", None)
    if name and Path(name).is_dir():
        return [Path(name)]
    try:
        repos = [repo for repo in scan_cache_dir().repos if (repo.repo_type, repo.repo_id) == ("model", name)]
    except CacheNotFound:
        return []
    found = {}
    for revision in (revision for repo in repos for revision in repo.revisions):
        weights = frozenset(file.blob_path for file in revision.files if file.file_name.endswith(".safetensors"))
        if weights and commit in (None, revision.commit_hash):
            found[weights] = revision.snapshot_path
    return list(found.values())
