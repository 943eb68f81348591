"""`--tool-call-format`, and what the server says of tools as it starts."""

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.server.assembly import about_tools
from tests.support.formats import CHATML

from .assembled import served_with

WITH_TOOLS = "{{ tools }}" + CHATML


@pytest.fixture
def start_up_line(pair_flags):
    def start(*flags):
        return about_tools(served_with(*pair_flags, "--prefix-cache-disk-gb", 0, *flags))

    return start


def test_the_flag_names_a_format_that_the_template_does_not_show(start_up_line):
    line = start_up_line("--chat-template", WITH_TOOLS)
    assert line.startswith("Tools do not work.") and "--tool-call-format" in line
    line = start_up_line("--chat-template", WITH_TOOLS, "--tool-call-format", "pythonic")
    assert line == "Tools work. The format of calls is pythonic."


def test_the_flag_is_refused_where_it_would_do_nothing(start_up_line):
    with pytest.raises(DFlashError, match="needs a --chat-template that shows tools"):
        start_up_line("--chat-template", CHATML, "--tool-call-format", "pythonic")
