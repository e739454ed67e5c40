"""Installing another release of transformers into a cache folder, which only the exporter's processes import from."""

import logging
import shutil
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import discard, locked, make_scratch_folder, remove_tree
from ovms_py.packages import installer
from ovms_py.repository.export.conversion import Bounds
from ovms_py.repository.export.environment import exporter

logger = logging.getLogger(__name__)

_METADATA = "transformers-*.dist-info"


def provide(name: str, bounds: Bounds) -> Path | None:
    """The folder to put first on the path of the exporter of `name`, or None if the installed release will do."""
    installed = exporter.distribution("transformers").version
    if _specifier(bounds).contains(installed, prereleases=True):
        return None
    wanted = _supported(bounds)
    if not (folder := _cached(wanted)):
        installer.require_permission(f"{name} needs transformers{wanted}")
        folder = installer.cache() / _folder_name(wanted)
        logger.info(
            "%s needs transformers%s, and %s is installed. Setting it up in %s", name, wanted, installed, folder
        )
        try:
            _set_up(wanted, folder)
        except (OSError, SetupError) as error:
            raise installer.NotInstalled(
                f"{name} needs transformers{wanted}, which cannot be set up: {str(error).rstrip('.')}. "
                f"Run this where there is a network, then pull again:\n{installer.as_typed(_command(wanted, folder))}"
            ) from None
    logger.info("The exporter alone uses transformers %s, from %s", _release_in(folder), folder)
    return folder


def _specifier(bounds: Bounds) -> SpecifierSet:
    ends = ((">=", bounds.oldest), ("<=", bounds.newest))
    return SpecifierSet(",".join(sign + release for sign, release in ends if release))


def _supported(bounds: Bounds) -> SpecifierSet:
    """Capped at the newest release that optimum-intel supports, unless the model needs a newer one."""
    if bounds.newest or _is_beyond_exporter(_specifier(bounds)):
        return _specifier(Bounds(bounds.oldest, bounds.newest or bounds.oldest))
    return _specifier(bounds) & _exporters_cap()


def _exporters_cap() -> SpecifierSet:
    return SpecifierSet(",".join(str(end) for end in _required_by_exporter("transformers") if end.operator[0] == "<"))


def _is_beyond_exporter(wanted: SpecifierSet) -> bool:
    return any(end.operator == ">=" and end.version not in _exporters_cap() for end in wanted)


def _required_by_exporter(package: str) -> SpecifierSet:
    required = map(Requirement, exporter.distribution("optimum-intel").requires or ())
    return next((each.specifier for each in required if each.name == package and not each.marker), SpecifierSet())


def _folder_name(wanted: SpecifierSet) -> str:
    words = {">=": "from", "<=": "to", "<": "below"}
    return "-".join(
        ["transformers", *(f"{words[end.operator]}-{end.version}" for end in sorted(wanted, key=str)[::-1])]
    )


def _cached(wanted: SpecifierSet) -> Path | None:
    releases = {_release_in(folder): folder for folder in installer.cache().glob("transformers-*")}
    fitting = [release for release in releases if release and release in wanted]
    return releases[max(fitting, key=Version)] if fitting else None


def _release_in(folder: Path) -> str | None:
    return next((each.stem.removeprefix("transformers-") for each in folder.glob(_METADATA)), None)


def _set_up(wanted: SpecifierSet, folder: Path) -> None:
    installer.require_network()
    with locked(folder.with_name("transformers"), "pull that sets up"):
        if _release_in(folder):
            return
        remove_tree(folder)
        for leftover in filter(Path.is_dir, folder.parent.glob(".*")):
            discard(leftover)
        # A short name: pip adds two folders, transformers 100 characters, and most of Windows allows 260 in all.
        scratch = make_scratch_folder(folder.parent, ".")
        try:
            installer.run(_command(wanted, scratch / "packages"), scratch, f"installing transformers{wanted}")
            _copy_packages(scratch / "packages", folder)
        finally:
            discard(scratch)


def _copy_packages(installed: Path, folder: Path) -> None:
    """Not by a rename: a virus scanner can block that, and the files would keep the ACL of pip's private folder."""
    [metadata] = installed.glob(_METADATA)
    left_out = {metadata.name, *(path.name for path in installed.glob("numpy*"))}  # PyTorch and OpenVINO keep theirs
    shutil.copytree(installed, folder, ignore=lambda parent, _: left_out if Path(parent) == installed else ())
    shutil.copytree(metadata, folder / metadata.name)  # last, as it marks the folder as whole


def _command(wanted: SpecifierSet, folder: Path) -> list[str]:
    pins = [f"numpy=={exporter.distribution('numpy').version}"]
    if not _is_beyond_exporter(wanted):
        pins.append(f"huggingface-hub{_required_by_exporter('huggingface-hub')}")
    return installer.command("--target", folder, f"transformers{wanted}", *pins)
