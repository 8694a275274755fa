from core_stubs import STUB_FILE, generate


def test_the_committed_stubs_match_the_built_core():
    assert STUB_FILE.read_text() == generate(), "_core.pyi is out of date; run `make stubs`"
