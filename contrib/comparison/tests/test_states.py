import unittest

from comparison import brief
from comparison.report import ratios
from comparison.rows import Row
from comparison.states import Sample, sort

NEAR, FAR = 30e-9, 90e-9


class Sorting(unittest.TestCase):
    def test_a_small_gain_shows_although_the_state_changes_between_libraries(self):
        ours = [Sample(1.0, NEAR, NEAR), Sample(3.0, FAR, FAR), Sample(1.0, NEAR, NEAR)]
        theirs = [Sample(3.3, FAR, FAR), Sample(1.1, NEAR, NEAR), Sample(3.3, FAR, FAR)]
        states = sort({"UCR": ours, "UCX": theirs})
        self.assertEqual([state.line for state in states], [NEAR, FAR])
        for state in states:
            self.assertEqual([round(it, 2) for it in ratios(state.times, "UCX")], [1.1])

    def test_a_sample_that_spans_two_states_or_has_no_peer_is_left_out(self):
        ours = [Sample(2.0, NEAR, FAR), Sample(1.0, NEAR, NEAR), Sample(3.0, FAR, FAR)]
        (state,) = sort({"UCR": ours, "UCX": [Sample(1.1, NEAR, NEAR)]})
        self.assertEqual(state.times, {"UCR": [1.0], "UCX": [1.1]})

    def test_a_brief_cell_has_the_fastest_peer_in_the_same_state(self):
        samples = {
            "UCR": [Sample(1e-6, NEAR, NEAR), Sample(3e-6, FAR, FAR)],
            "UCX": [Sample(9e-6, FAR, FAR), Sample(2e-6, NEAR, NEAR)],
            "ob1": [Sample(6e-6, FAR, FAR)],
        }
        self.assertEqual(brief.cell(Row("shm", "reduce", 8), samples), "3.00 (2.00)")

    def test_samples_without_a_line_are_one_state(self):
        (state,) = sort({"UCR": [Sample(1.0, 0, 0), Sample(2.0, 0, 0)]})
        self.assertEqual(state.times, {"UCR": [1.0, 2.0]})
