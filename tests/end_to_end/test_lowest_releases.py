import pytest
from packaging.requirements import Requirement

from scripts.correctness import lowest
from scripts.support.command import ScriptError


@pytest.mark.slow
def test_the_product_works_with_the_lowest_release_of_each_dependency():
    assert lowest.main([]) == 0


def test_each_dependency_must_have_a_lower_bound():
    assert lowest.lowest(Requirement("tokenizers<1,>=0.22.1")) == "tokenizers==0.22.1"
    with pytest.raises(ScriptError, match="tokenizers no lower bound"):
        lowest.lowest(Requirement("tokenizers<1"))
