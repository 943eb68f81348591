"""The commands, started on several ranks."""

from tests.ranks.harness import DFLASH2, ranks_running


def test_generate_on_two_ranks_prints_what_one_process_does(dflash2, pair_flags):
    command = ["generate", *pair_flags, "--prompt", "Hello", "--max-tokens", "24"]
    with ranks_running(2, *DFLASH2, *command) as ranks:
        assert ranks.succeed() == dflash2(*command)[1]
        assert ranks.out(1) + ranks.err(1) == ""
