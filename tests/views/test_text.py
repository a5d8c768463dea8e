from evalkit.records.wording import listed
from evalkit.views.text import commands


def test_a_command_keeps_the_stop_that_follows_it_and_a_lone_backtick_is_text():
    assert commands("Run `a b`, then `c`. It`s\nover")[:3] == [
        ("Run ", "a b", ","),
        (" then ", "c", "."),
        (" It`s\nover", "", ""),
    ]


def test_a_list_reads_as_prose_and_counts_what_it_leaves_out():
    assert [listed("abcd"[:count], 3) for count in range(5)] == ["", "a", "a and b", "a, b and c", "a, b, c and 1 more"]
