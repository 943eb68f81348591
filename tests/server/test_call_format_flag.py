"""`--tool-call-format`, and what the server says of tools as it starts."""

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.cli.parser import build_parser
from dflash2_mlx.cli.serving import _about_tools, _served
from tests.support.formats import CHATML

WITH_TOOLS = "{{ tools }}" + CHATML


@pytest.fixture
def start_up_line(pair_flags):
    def start(*flags):
        args = ["serve", *map(str, pair_flags), "--prefix-cache-disk-gb", "0", *flags]
        return _about_tools(_served(build_parser().parse_args(args)))

    return start


def test_the_flag_names_a_format_that_the_template_does_not_show(start_up_line):
    line = start_up_line("--chat-template", WITH_TOOLS)
    assert line.startswith("Tools do not work.") and "--tool-call-format" in line
    line = start_up_line("--chat-template", WITH_TOOLS, "--tool-call-format", "pythonic")
    assert line == "Tools work. The format of calls is pythonic."


def test_the_flag_is_refused_where_it_would_do_nothing(start_up_line):
    with pytest.raises(DFlashError, match="needs a --chat-template that shows tools"):
        start_up_line("--chat-template", CHATML, "--tool-call-format", "pythonic")
