"""Changes a JSON record in ways that keep it JSON, and often keep its types. Changed bytes seldom do either."""

import copy

_NUMBERS = [0, 1, -1, 2, 9, 137, 1 << 31, 1 << 69, 1 << 80]
_LIKE = {
    int: _NUMBERS,
    float: [*_NUMBERS, 1e-300, 9e29, -9e29, 1e300, float("nan"), float("inf")],
    bool: [True, False],
    str: ["", " ", "rank", "front", "serving", "silent", "dead", "log", "T", "0", "²", "9" * 5000, "\ud800", "<b>\n"],
}
_ANY = [None, [], {}, {"\ud800": ""}, *(value for values in _LIKE.values() for value in values)]


def garbled(record, random):
    record = copy.deepcopy(record)
    for _ in range(random.randint(1, 4)):
        if places := list(_places(record)):
            parent, key = random.choice(places)
            value, dice = parent[key], random.randrange(10)
            if dice == 0:
                del parent[key]
            elif isinstance(value, list) and dice < 9:
                parent[key] = copy.deepcopy(value[:1]) + value if dice < 5 else []
            else:
                parent[key] = copy.copy(random.choice(_LIKE.get(type(value), _ANY) if dice < 9 else _ANY))
    return record


def _places(value):
    """Of stacks and logs only the top, or most changes would fall there."""
    keys = value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])
