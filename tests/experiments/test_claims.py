from experiments import claims


def test_the_best_block_is_scored_on_the_other_half_of_the_episodes():
    skipped = {12: [60, 50], 13: [40, 58], 14: [62, 51], 15: [44, 57]}
    records = [{"episode": index, "accuracy": 50, "without_layer": x} for index, x in skipped.items()]
    assert claims.held_out_gain(records) == ([1, 2], [-10, -6, 0, 1])
