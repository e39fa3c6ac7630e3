from app import total


def test_it_adds_up():
    assert total([1, 2]) == 3
