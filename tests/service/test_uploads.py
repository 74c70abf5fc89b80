import io

from hypothesis import given
from hypothesis import strategies as st

from demur.api.uploads import ChunkBuffer

LENGTHS = st.sampled_from([0, 1, 5, 16_383, 16_384, 40_000])


@given(st.lists(LENGTHS, max_size=8), st.lists(st.tuples(st.integers(0, 150_000), LENGTHS), max_size=6), st.randoms())
def test_upload_buffer_reads_and_seeks_like_bytesio(lengths, reads, random):
    buffer = ChunkBuffer()
    joined = io.BytesIO()
    for length in lengths:
        chunk = random.randbytes(7) * (length // 7) + bytes(length % 7)
        buffer.add(chunk)
        joined.write(chunk)
    file = buffer.to_file("upload")
    assert file.read() == joined.getvalue()
    with file.open() as stream:
        assert stream.seek(0, io.SEEK_END) == file.size
        for offset, count in reads:
            assert (stream.seek(offset), stream.read(count)) == (joined.seek(offset), joined.read(count))
