import pytest

import nspeed
from nspeed.extras import require


def test_only_what_is_missing_is_named_with_its_install_command():
    require("media", "numpy")
    with pytest.raises(nspeed.Error, match=r"needs no_such_library\. .*pip install 'nspeed\[media\]'"):
        require("media", "numpy", "no_such_library")
