"""A sweep over a DataFrame."""

import pandas

import hpcdispatch as hd


def test_a_data_frame_keeps_its_types():
    frame = pandas.DataFrame({"id": ["007"], "n": [2**60 + 1], "T": [1.5]}).set_index("id")
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        [keywords] = d.parameter_sweep(dict, frame)
    assert repr(keywords) == repr({"id": "007", "n": 2**60 + 1, "T": 1.5})
