"""docs/api.md lists what is public: no more, and no less."""

import importlib
import re

import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text()
SECTIONS = dict(re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))


@pytest.mark.parametrize("name", ["tilefarm", "tilefarm.extend"])
def test_a_module_exports_what_the_page_lists(name):
    module = importlib.import_module(name)
    first_cells = re.findall(r"^\| (`.*?) \|", SECTIONS[name], re.M)
    assert sorted(re.findall(r"`(\w+)`", "".join(first_cells))) == sorted(module.__all__)
    for each in module.__all__:
        assert getattr(module, each) is not None
