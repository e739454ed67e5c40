import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from ovms_py.errors import SetupError
from ovms_py.speech.extra import require_extra
from scripts.support.checkout import ROOT

EXTRA = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]["speech"]


@pytest.mark.parametrize("package", [Requirement(each).name for each in EXTRA])
def test_each_package_of_the_extra_is_missed(monkeypatch, package):
    require_extra("whisper")
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(SetupError, match=r'whisper is a speech model.* install .*"ovms-py\[speech\]"'):
        require_extra("whisper")
