import math

import pytest

from fewbits.evaluation.accuracy import Accuracy, Answer, Example, TaskFacts, paired_interval
from fewbits.evaluation.grading import is_right, labels_among


def result(both=0, lost=0, gained=0, neither=0):
    pairs = both * [(1, 1)] + lost * [(1, 0)] + gained * [(0, 1)] + neither * [(0, 0)]
    before, after = ([Answer("", bool(x)) for x in side] for side in zip(*pairs, strict=True))
    examples = [Example(str(index), "") for index in range(len(pairs))]
    return Accuracy(TaskFacts("task", "match", examples, len(pairs), False), after, before)


def test_the_paired_figures():
    found = result(both=5, lost=3, gained=1, neither=1)
    assert (found.original_accuracy, found.accuracy) == (0.8, 0.6)
    assert (found.difference, found.flipped) == (-0.2, 0.4)
    assert [flip.question for flip in found.lost + found.gained] == ["5", "6", "7", "8"]


@pytest.mark.parametrize("count", [5, 20, 100])
@pytest.mark.parametrize(("down", "up"), [(0.01, 0), (0.03, 0.03), (0.1, 0.02), (0.4, 0.1)])
def test_the_interval_covers_the_true_difference(count, down, up):
    coverage = 0
    for lost in range(count + 1):
        for gained in range(count - lost + 1):
            low, high = paired_interval(lost, gained, count)
            assert -1 <= low <= (gained - lost) / count <= high <= 1
            ways = math.comb(count, lost) * math.comb(count - lost, gained)
            chance = ways * down**lost * up**gained * (1 - down - up) ** (count - lost - gained)
            coverage += chance * (low <= up - down <= high)
    assert coverage > 0.94


def test_with_many_flips_the_interval_is_the_normal_one():
    margin = 1.96 * math.sqrt((0.15 - 0.05**2) / 10_000)
    expected = -0.05 - margin, -0.05 + margin
    assert paired_interval(1000, 500, 10_000) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((10, 0, 0, 10), "too few to tell"),
        ((100, 0, 0, 100), "about the same"),
        ((100, 12, 8, 80), "too few to tell"),
        # The exact sign test gives these two p = 0.06 and p = 0.03.
        ((100, 5, 0, 95), "too few to tell"),
        ((100, 6, 0, 94), "worse"),
        ((100, 0, 6, 94), "better"),
        ((0, 0, 0, 500), "too hard to tell"),
    ],
)
def test_the_verdict(counts, verdict):
    assert result(*counts).verdict == verdict


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("9 * 2 = 18, so she makes $18.00.", "18", "9"),
        ("It costs $1,250.", "1250", "250"),
        ("The days are 1,2,30", "30", "1230"),
        ("That leaves 7-3", "3", "-3"),
        ("It falls to \N{MINUS SIGN}4 degrees", "-4", "4"),
        ("A loss of -$5", "-5", "5"),
        ("The share is .5", "0.50", "5"),
        ("So 25% of them", "25%", "2"),
        ("#### 18\nThat took 3 steps.", "18", "3"),
        ("#### Step 1\nIt is 12.", "12", "1"),
        (r"\boxed{\$1{,}000} over 2 days", "1,000", "2"),
        ("It is NEW\nYork, of course.", "New York.", "Yor"),
        ("That is a B.", "B", "A"),
        ("Write it in C++.", "c++", "C#"),
        ("首都是北京。", "北京", "上海"),
    ],
)
def test_grading(reply, right, wrong):
    assert is_right(reply, [right])
    assert is_right(reply, [wrong, right])
    assert not is_right(reply, [wrong])
    assert not is_right("", [right])


def test_of_a_few_recurring_answers_the_first_that_is_named_counts():
    labels = labels_among([["yes"], ["no"], ["no"], ["yes"]])
    assert is_right("Yes, there is no doubt.", ["yes"], labels)
    assert not is_right("Yes, there is no doubt.", ["no"], labels)
    assert is_right("Not Rome, but Oslo.", ["Oslo"], labels_among([["Rome"], ["Oslo"]]))
