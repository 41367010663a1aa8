import pytest

pytest.register_assert_rewrite("tests.data.support")


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """Gives the `DataInfo` of tidy class folders with the splits asked for."""
    import functools

    from tests.data.support import classes, load

    return functools.cache(
        lambda *splits: load(classes(tmp_path_factory.mktemp("clean"), *splits)).info
    )
