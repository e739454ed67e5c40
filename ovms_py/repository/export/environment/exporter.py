"""The exporter's packages: the `export` extra if it is installed, or else a copy that is set up in the cache folder.

PyTorch is installed first and alone, so that its build can be chosen. The installer then resolves the rest. For each
package that it must not fetch, it gets a placeholder, which is a wheel with no files.
"""

import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import sys
import zipfile
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import discard, locked, remove_tree
from ovms_py.packages import installer
from ovms_py.progress import human_size
from ovms_py.repository.export.environment import without_cuda
from ovms_py.repository.paths import write_atomically

logger = logging.getLogger(__name__)

# In bytes, to download and then on disk. Measured on Linux, with PyTorch 2.13 for CPUs and 2.14 for CUDA.
_CPU_SIZES, _CUDA_SIZES = (320e6, 1.2e9), (760e6, 1.8e9)
_SHARED = ("openvino", "openvino_tokenizers")  # the server's own releases write the model that it reads
_READY = "packages.txt"  # is written last, and says where in its folder the installer put the packages


def provide(name: str) -> None:
    """Sets the exporter up for the model `name`, unless it is there."""
    if is_ready():
        return
    need, folder = f"{name} must be converted to OpenVINO's format, which needs the exporter", _folder()
    installer.require_permission(need)
    try:
        installer.require_network()
        with locked(folder, "pull that sets up"):
            if not is_ready():
                _set_up(name, folder)
    except (OSError, SetupError) as error:
        raise installer.NotInstalled(
            f"{need}. It cannot be set up in {folder}: {str(error).rstrip('.')}.\n"
            'Pull again, run `pip install "ovms-py[export]"`, or choose a ready model from '
            "https://huggingface.co/OpenVINO."
        ) from None


def is_ready() -> bool:
    return _is_installed() or cached_packages() is not None


def cached_packages() -> Path | None:
    """What to put on the path of the exporter's processes. None if the extra is installed."""
    if _is_installed() or not (ready := _folder() / _READY).is_file():
        return None
    return ready.parent / ready.read_text(encoding="utf-8")


def distribution(package: str) -> Distribution:
    """As the exporter's processes see it."""
    folder = cached_packages()
    return _installed_in(folder, package) if folder else importlib.metadata.distribution(package)


def _is_installed() -> bool:
    return bool(importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.intel"))


def _requirements(of: Distribution, extra: str = "") -> list[Requirement]:
    """Those that apply on this machine, without their markers."""
    found = [Requirement(line) for line in of.requires or ()]
    found = [each for each in found if not each.marker or each.marker.evaluate({"extra": extra})]
    for requirement in found:
        requirement.marker = None
    return found


def _export_extra() -> list[Requirement]:
    """As pyproject.toml lists it."""
    own = importlib.metadata.distribution("ovms-py")
    for_serving = _requirements(own)
    return [each for each in _requirements(own, "export") if each not in for_serving]


def _folder() -> Path:
    """A release that asks for other versions gets a new one."""
    digest = hashlib.sha256(ascii(sorted(map(str, _export_extra()))).encode()).hexdigest()
    return installer.cache() / f"exporter-{digest[:6]}"


def _set_up(name: str, folder: Path) -> None:
    remove_tree(folder)
    (scratch := folder / "tmp").mkdir(parents=True)
    try:
        if sys.platlibdir == "lib64":  # as on Fedora. The link, which a venv has too, keeps all packages in one place
            (folder / "lib").mkdir()
            (folder / "lib64").symlink_to("lib")
        torch, has_cuda = _choose_torch(scratch)
        _announce(name, folder, *(_CUDA_SIZES if has_cuda else _CPU_SIZES))
        installer.run(installer.command("--prefix", folder, "--no-deps", torch), scratch, "installing PyTorch")
        metadata = next(folder.glob("**/torch-*.dist-info"))
        _install_the_rest(folder, metadata, scratch)
        _try_import(metadata.parent, scratch)
        discard(scratch)
        write_atomically(folder / _READY, metadata.parent.relative_to(folder).as_posix())
    except BaseException:
        discard(folder)
        raise
    logger.info("The exporter is set up, with PyTorch %s", _installed_in(metadata.parent, "torch").version)


def _choose_torch(scratch: Path) -> tuple[str, bool]:
    """What to ask for, and whether to expect a CUDA build. Only on Linux is that the plain one."""
    torch = next(each for each in _export_extra() if each.name == "torch")
    offered = torch.specifier.filter(installer.versions_offered("torch", scratch))
    if for_cpus := [version for version in offered if version.endswith("+cpu")]:
        return f"torch=={max(for_cpus, key=Version)}", False
    return str(torch), sys.platform == "linux"


def _announce(name: str, folder: Path, download: float, disk: float) -> None:
    logger.info(
        "%s must be converted, so the exporter is set up first, once: about %s to download, and %s on disk in %s",
        *(name, human_size(download), human_size(disk), folder),
    )
    if (free := shutil.disk_usage(folder).free) < download + disk:
        raise SetupError(f"{human_size(download + disk)} are needed for that, and {human_size(free)} are free")


def _install_the_rest(folder: Path, torch_metadata: Path, scratch: Path) -> None:
    packages, torch = torch_metadata.parent, Distribution.at(torch_metadata)
    placeholders = [
        _placeholder(scratch, "torch", torch.version, without_cuda.needed(_requirements(torch))),
        # optimum-intel asks for it, but no stage imports it. An index may not have it for this build of PyTorch.
        _placeholder(scratch, "torchvision", f"0.{Version(torch.version).minor + 15}"),
        *(_placeholder(scratch, package, importlib.metadata.version(package)) for package in _SHARED),
    ]
    # The stages import our own modules too, so what comes along must suit those.
    for_serving = _requirements(importlib.metadata.distribution("ovms-py"))
    limits = "".join(f"{each.name}{each.specifier}\n" for each in for_serving)
    (scratch / "limits.txt").write_text(limits, encoding="ascii")
    aside = shutil.move(torch_metadata, scratch)  # or the placeholder would replace the real one
    wanted = map(str, (*placeholders, *_export_extra()))
    command = installer.command("--prefix", folder, "--constraint", "limits.txt", *wanted)
    installer.run(command, scratch, "installing optimum-intel and transformers")
    for wheel in placeholders:
        remove_tree(packages / wheel.name.replace("-py3-none-any.whl", ".dist-info"))
    shutil.move(aside, packages)


def _placeholder(folder: Path, package: str, version: str, requirements: Iterable[Requirement] = ()) -> Path:
    path, about = folder / f"{package}-{version}-py3-none-any.whl", f"{package}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {package}", f"Version: {version}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{about}/METADATA", "\n".join(fields) + "\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    return path


def _try_import(packages: Path, scratch: Path) -> None:
    """So that a PyTorch that cannot start is not kept."""
    path = os.pathsep.join(filter(None, (str(packages), os.environ.get("PYTHONPATH"))))
    while True:
        try:
            installer.run([sys.executable, "-c", "import torch"], scratch, "starting PyTorch", {"PYTHONPATH": path})
            return
        except SetupError as error:
            if not without_cuda.stand_in(packages, str(error)):
                raise


def _installed_in(folder: Path, package: str) -> Distribution:
    return next(iter(importlib.metadata.distributions(name=package, path=[str(folder), *sys.path])))
