"""What a private site leaves out of its reports, as counts over a few samples describe them."""

from msgspec.structs import replace

from siftline_common.protocol.reports import Duel, Report


def discreet(report: Report, fewest: int) -> Report:
    """Only the counts that cover `fewest` samples or more.

    >>> from siftline_common.protocol.reports import Tally
    >>> few, many = Tally(1, [2], correct=[2]), Tally(2, [9, 3], correct=[1])
    >>> discreet(Report(7, [few, many]), 10).tallies == [Tally(2, [9, 3])]
    True
    """
    tallies = []
    for tally in report.tallies:
        if tally.seen < fewest:
            tally = replace(tally, predicted=[], confidence=[], inputs=[])
        if tally.labelled < fewest:
            tally = replace(tally, correct=[], mistakes={})
        if tally.seen or tally.labelled:
            tallies.append(tally)
    duels = [
        duel if duel.labelled >= fewest else Duel(duel.release, duel.rival, duel.seen)
        for duel in report.duels
    ]
    return Report(report.id, tallies, duels)


def discreet_problem(problem: str) -> str:
    """A library's error may quote the values that it failed on.

    >>> discreet_problem("release 3 was refused: it does not run: index 4711 is out of range")
    'release 3 was refused'
    """
    return problem.partition(":")[0]
