import json
import shlex

import pytest

from denoised.cli.extras import install_line


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        (None, [".[worker]"]),
        ({"url": "file:///my%20src", "dir_info": {"editable": True}}, ["-e", "/my src[worker]"]),
        ({"url": "file:///tmp/d.whl", "archive_info": {}}, ["/tmp/d.whl[worker]"]),
        (
            {"url": "https://example.org/d.whl", "archive_info": {}},
            ["denoised[worker] @ https://example.org/d.whl"],
        ),
        (
            {"url": "https://example.org/d.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["denoised[worker] @ git+https://example.org/d.git@abc"],
        ),
    ],
)
def test_an_extra_is_installed_from_where_this_copy_came(origin, arguments):
    line = install_line("worker", origin and json.dumps(origin))
    assert shlex.split(line, comments=True)[1:] == ["-m", "pip", "install", *arguments]
