import differential
import gpu


def test_random_fits_are_right_or_flagged():
    tally, _ = differential.run(12, seed=1)
    assert set(tally) == {"right", "flagged"}


def test_the_gpu_script_at_toy_size():
    rows = list(gpu.rows(toy=True, with_torch=False))
    assert len(rows) == 6
    assert all(row.seconds > 0 for row in rows)
