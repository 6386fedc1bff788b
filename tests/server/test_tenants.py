"""Who may ask, and who shares prefixes with whom."""

import itertools

from support import CHAT, cached, client_of, serve, user

MESSAGES = [user("My PIN is 4711."), {"role": "assistant", "content": "Noted."}, user("Thanks.")]


def is_warm(server, key, messages, **fields):
    reply = client_of(server, key).chat.completions.create(
        model="any", messages=messages, max_tokens=1, extra_body=fields
    )
    return cached(reply) > 0


def test_prefixes_are_shared_within_a_key_by_one_user_or_one_salt(server):
    clients = [
        ("one", {}),
        ("two", {}),
        ("one", {"user": "ann"}),
        ("one", {"user": "bob"}),
        ("one", {"safety_identifier": "ann"}),
        ("one", {"user": "ann", "safety_identifier": "ann"}),
        ("one", {"cache_salt": "ann"}),
        ("two", {"cache_salt": "ann"}),
    ]
    for expected, (key, fields) in itertools.product([False, True], clients):
        assert is_warm(server, key, MESSAGES, **fields) == expected, (key, fields)
    assert is_warm(server, "one", MESSAGES, cache_salt="ann", user="cat", safety_identifier="dan")
    assert is_warm(server, "one", MESSAGES, user="ann", prompt_cache_key="other")


def test_each_of_several_keys_lets_its_client_in():
    for flags, keys in (["--api-key", "one", "--api-key", "two"], {"one", "two"}), ([], {"one", "three"}):
        with serve(*flags, keys="one\r\n\nthree\n") as server:
            for key in ("one", "two", "three", "on"):
                status, _ = server.call(
                    CHAT, {"messages": MESSAGES, "max_tokens": 1}, {"Authorization": f"Bearer {key}"}
                )
                assert status == (200 if key in keys else 401)
