"""One repository on a Hugging Face hub: which of its files we need, and fetching them."""

import errno
import logging
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from ovms_py.errors import SetupError
from ovms_py.repository.paths import stays_inside
from ovms_py.repository.recognition import WEIGHTS

logger = logging.getLogger(__name__)

# Configuration, tokenizers, templates and graphs.
_DESCRIPTIONS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".pbtxt")
_DESCRIPTION_FOLDERS = (".", "1_Pooling", "additional_chat_templates")
_ANNOUNCED_BYTES = 10_000_000


class Remote:
    """All files come from the revision that was newest when this was made."""

    def __init__(self, name: str) -> None:
        self.name = name
        logging.getLogger("huggingface_hub").handlers.clear()  # or each of its warnings would show twice
        if not sys.stderr.isatty():
            disable_progress_bars()
        with self._explained():
            info = huggingface_hub.HfApi().model_info(name, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        self.revision = info.sha
        self.sizes: Mapping[str, int | None] = {
            file.rfilename: file.size for file in info.siblings or () if stays_inside(file.rfilename)
        }

    @property
    def is_openvino(self) -> bool:
        return WEIGHTS in self.sizes

    def descriptions(self) -> list[str]:
        return [
            name
            for name in self.sizes
            if str(PurePosixPath(name).parent) in _DESCRIPTION_FOLDERS
            and (name.endswith(_DESCRIPTIONS) or name.upper().startswith(("LICENSE", "NOTICE")))
        ]

    def openvino_weights(self) -> list[str]:
        return self._top_level("openvino_", (".xml", ".bin"))

    def code(self) -> list[str]:
        return self._top_level("", (".py",))

    def pytorch_weights(self) -> list[str]:
        """One copy of the weights, where a repository has them in several formats."""
        if weights := self._top_level("model", (".safetensors",)) or self._top_level("pytorch_model", (".bin",)):
            return weights
        if ggufs := self._ggufs():
            raise SetupError(f"{self.name} holds GGUF files. Choose one with --gguf_filename: {ggufs}.")
        raise SetupError(f"{self.name} holds no OpenVINO, GGUF or PyTorch weights.")

    def gguf_parts(self, first: str) -> list[str]:
        if first not in self.sizes or not first.endswith(".gguf"):
            raise SetupError(f"{self.name} has no GGUF file {first}. It has: {self._ggufs() or 'none'}.")
        numbered, split, total = first.rpartition("-of-")
        stem, _, number = numbered.rpartition("-")
        if not (split and number.isdigit()):
            return [first]
        if int(number) != 1:
            raise SetupError(f"Give --gguf_filename the first part: {stem}-{1:0{len(number)}}-of-{total}.")
        return sorted(name for name in self.sizes if name.startswith(f"{stem}-") and name.endswith(split + total))

    def download(self, names: Iterable[str], folder: Path) -> None:
        """Files that an earlier attempt finished are not fetched again."""
        names = list(names)
        folder.mkdir(parents=True, exist_ok=True)
        needed = sum(self.sizes[name] or 0 for name in names if not (folder / name).exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise OSError(errno.ENOSPC, f"{needed / 1e9:.1f} GB are needed and {free / 1e9:.1f} GB are free")
        for name in names:
            size = self.sizes[name]
            if (size or 0) >= _ANNOUNCED_BYTES or name.endswith((".safetensors", ".gguf")):
                logger.info("Downloading %s%s", name, f" ({size / 1e6:,.0f} MB)" if size else "")
            with self._explained():
                huggingface_hub.hf_hub_download(self.name, name, revision=self.revision, local_dir=folder)
            if size is not None and (folder / name).stat().st_size != size:
                (folder / name).unlink()
                raise SetupError(f"{name} of {self.name} arrived incomplete. Pull again to go on.")

    def _top_level(self, prefix: str, suffixes: tuple[str, ...]) -> list[str]:
        return [name for name in self.sizes if "/" not in name and name.startswith(prefix) and name.endswith(suffixes)]

    def _ggufs(self) -> str:
        return ", ".join(name for name in self.sizes if name.endswith(".gguf"))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        hub = constants.ENDPOINT
        try:
            yield
        except errors.GatedRepoError:
            raise SetupError(
                f"{self.name} is gated. Accept its terms at {hub}/{self.name}, then set HF_TOKEN to your access token."
            ) from None
        except errors.HFValidationError as error:
            raise SetupError(str(error)) from None
        except errors.OfflineModeIsEnabled:
            raise SetupError(f"{self.name} is not in the repository, and HF_HUB_OFFLINE forbids pulling it.") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403, 404):
                raise SetupError(
                    f"{hub} does not give out {self.name} (HTTP {status}). "
                    "Check the spelling; for a private model, set HF_TOKEN."
                ) from None
            raise SetupError(f"{hub} answered HTTP {status} for {self.name}. Pull again later to go on.") from None
        except Exception as error:  # which HTTP library raises it depends on the version of huggingface_hub
            if isinstance(error, OSError) and error.errno:
                raise  # the disk's fault, not the hub's
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise SetupError(
                f"Cannot fetch {self.name} from {hub}: {cause}\n"
                "Check the network, https_proxy and HF_ENDPOINT, then pull again to go on."
            ) from None
