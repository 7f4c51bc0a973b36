import weakref

from nspeed.cli.run.output import Report
from nspeed.runtime.results import Result, Timings


class Ids(list):
    """A list that a weak reference can follow."""


def test_only_json_keeps_the_history_that_each_turn_of_a_chat_carries():
    for as_json in (False, True):
        report, history = Report(0.0, as_json), Ids(range(50))
        watched = weakref.ref(history)
        report.add([Result("Hi", [1, 2, 3], history, "eos", Timings(1.0, 1.0))])
        del history
        assert (watched() is not None) == as_json
        assert (report.prompt_tokens, report.new_tokens) == (50, 3)
