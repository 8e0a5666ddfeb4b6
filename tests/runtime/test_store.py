import numpy as np

from qcompiler.runtime.store import Store


def test_an_entry_that_is_damaged_anywhere_counts_as_missing(tmp_path):
    store = Store(tmp_path)
    store.save("key", {"counts": np.arange(3), "range": (0.5, None)})
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    assert store.load("key")["counts"].tolist() == [0, 1, 2]
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert store.load("key") is None


def test_an_entry_under_the_name_of_another_counts_as_missing(tmp_path):
    store = Store(tmp_path)
    store.save("one", 1)
    store._path("one").rename(store._path("two"))
    assert store.load("two") is None
