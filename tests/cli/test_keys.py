import subprocess
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyedlock import GLOBAL, KeyedLock, Limiter, UniqueJobs, Window
from keyedlock._api.keys import backend_name
from keyedlock._api.portable import encode_key
from keyedlock.cli._words import key_word, name_word, read_key, read_name
from tests.support.waiting import eventually

ID = UUID(int=7)
KEYS = [
    42,
    "42",
    -5,
    "-5",
    "--json",
    "007",
    b"42",
    ID,
    str(ID),
    GLOBAL,
    "GLOBAL",
    ("a", 1),
    ("a", "1"),
    (ID,),
]
KEYS += ["a b", "it's", '"$HOME"!`', "back\\slash", "(", "\N{SNOWMAN}\n", "user:a@b.c", "*", "~", "x" * 300]
CHARACTERS = "ab01U '\"\\$!`-(),#\n\0\xe9"
HOSTILE = "\x1b[2J\x9b\u202e[bold]x[/nope]:smile:"


def through_a_shell(words):
    done = subprocess.run(["sh", "-c", f"printf '%s\\0' {words}"], capture_output=True, text=True, check=True)
    return done.stdout.split("\0")[:-1]


async def test_whatever_ls_prints_can_be_pasted_into_show(cli, backend):
    lock = KeyedLock(name="$my name", backend=backend)
    tokens = {(await lock.acquire(key)).fencing_token for key in KEYS}
    title, header, *rows = (await cli("ls")).out.splitlines()
    [name] = through_a_shell(title.partition(": ")[0])
    words = through_a_shell(" ".join(row[: header.index("HOLDERS")] for row in rows))
    shown = [(await cli("show", name, word, "--json")).json for word in words]
    assert sorted(each["holders"][0]["fencing_token"] for each in shown) == sorted(tokens)
    assert len((await cli("ls", "$my name", "--json")).json["keys"]) == len(KEYS)


@settings(max_examples=50)
@given(
    st.recursive(
        st.text(CHARACTERS) | st.binary() | st.integers() | st.uuids(),
        lambda part: st.tuples(part, part),
        max_leaves=4,
    )
)
def test_the_text_in_json_names_its_key(key):
    assert read_key(encode_key(key)) == key


@settings(max_examples=50)
@given(st.text(CHARACTERS, min_size=1), st.text(CHARACTERS))
def test_words_are_read_back(name, key):
    name_again, key_again = through_a_shell(f"{name_word(backend_name(name))} {key_word(encode_key(key))}")
    assert (read_name(name_again), read_key(key_again)) == (backend_name(name), key)


@pytest.mark.parametrize(
    "word", ["007", "1_000", "0x10", "1.5", "True", "1,2", "42 ", "42\n", "4#x", str(ID)]
)
def test_what_only_resembles_a_literal_is_text(word):
    assert read_key(word) == word


@pytest.mark.parametrize(
    ("key", "typed"),
    [("42", "42"), (42, "'42'"), (ID, ID), (b"x", "x"), (("a", "1"), "('a',1)"), ("GLOBAL", GLOBAL)],
)
async def test_a_like_looking_key_is_pointed_out(cli, backend, key, typed):
    await KeyedLock(name="n", backend=backend).acquire(key)
    shown = (await cli("show", "n", typed, "--json")).json
    assert (shown["holders"], shown["similar"]) == ([], [encode_key(key)])
    assert f"Did you mean {key_word(encode_key(key))} (" in (await cli("show", "n", typed)).out


async def test_escape_sequences_and_markup_are_shown_as_text(cli, backend, monkeypatch, start):
    monkeypatch.setattr("socket.gethostname", lambda: HOSTILE)
    limiter = Limiter(Window(5, per=60), name=HOSTILE, backend=backend)
    start(limiter.run(HOSTILE, eventually, lambda: False, job_id=HOSTILE))
    await UniqueJobs(name=HOSTILE, backend=backend).claim(HOSTILE, HOSTILE)
    await limiter.status(HOSTILE)
    for arguments, mentions in [
        (["ls"], 6),
        (["show", HOSTILE, HOSTILE], 5),
        (["release", HOSTILE, HOSTILE, "--fencing-token", 1], 2),
    ]:
        _, out, err = await cli(*arguments)
        assert (out + err).count(ascii(HOSTILE)[1:-1]) == mentions
        assert all(line.isascii() and line.isprintable() for line in (out + err).split("\n"))
