"""A package index of made-up wheels in a folder, for the real pip."""

import os
import zipfile


def use_index(tmp_path, monkeypatch):
    """Gives the function that adds a wheel. The cache folder is `my cache`."""
    (folder := tmp_path / "wheels").mkdir()
    settings = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder.as_uri(), "PIP_CONFIG_FILE": os.devnull}
    for key, value in (settings | {"XDG_CACHE_HOME": str(tmp_path / "my cache")}).items():
        monkeypatch.setenv(key, value)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)

    def add(name, version, *requirements, extras=(), files=None, is_pure=True):
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
        fields += [f"Provides-Extra: {extra}" for extra in extras]
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            about = f"{name}-{version}.dist-info"
            for path, text in ({"__init__.py": f"made_up = {version!r}"} | (files or {})).items():
                wheel.writestr(f"{name}/{path}", text)
            wheel.writestr(f"{about}/METADATA", "\n".join(fields) + "\n")
            wheel.writestr(
                f"{about}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: {str(is_pure).lower()}\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{about}/RECORD", "")

    return add
