from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from governor.shim import protocol

words = st.binary().map(lambda word: word.replace(b"\0", b""))


@given(words.filter(bool), st.lists(words), st.booleans(), st.booleans())
def test_a_request_reads_back(program, arguments, has_timeout, on_terminal):
    request = protocol.Request([program, *arguments], b"7", has_timeout, on_terminal)
    assert vars(protocol.Request.decode(request.encode())) == vars(request)


@given(st.integers(1, 99), st.integers(-1, 2**62), st.none() | st.binary())
def test_what_it_asks_of_gpus_reads_back_and_sets_no_flag(count, memory, visible):
    request = protocol.Request([b"a"], b"", False, False)
    request.gpus, request.gpu_memory, request.visible = count, memory, visible
    assert vars(protocol.Request.decode(request.encode())) == vars(request)


def test_a_huge_request_is_cut_and_says_so():
    message = protocol.Request([b"cc", b"x" * 10**6], b"", False, False).encode()
    assert len(message) == protocol.MAX_MESSAGE
    assert protocol.Request.decode(message).argv[1].endswith(b"x...")


@given(st.binary() | st.lists(st.sampled_from([b"1", b"", b"t", b"\xff"])).map(b"\0".join))
def test_garbage_is_a_request_with_a_program_or_a_value_error(message):
    with suppress(ValueError):
        assert protocol.Request.decode(message).argv[0]
