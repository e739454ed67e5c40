"""The user's own folders: one for what ovms-py can make again, and one for models."""

from pathlib import Path

import platformdirs


def user_cache() -> Path:
    """`~/.cache/ovms-py`, or `%LOCALAPPDATA%\\ovms-py`. It may not exist yet, or not be writable."""
    return platformdirs.user_cache_path("ovms-py", appauthor=False, opinion=False)


def user_models() -> Path:
    """`~/.local/share/ovms-py/models`, or `%LOCALAPPDATA%\\ovms-py-models`. It may not exist yet."""
    data = platformdirs.user_data_path("ovms-py", appauthor=False)
    # Windows has one place for both, and deleting the cache must not delete the models.
    return data.with_name("ovms-py-models") if data == user_cache() else data / "models"
