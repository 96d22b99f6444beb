"""The demo's task: dates as people write them, and their ISO form."""

import datetime
import random

_MONTHS = (
    "January February March April May June July August September October November December"
).split()
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
).split()
_ORDINALS += [f"twenty-{word}" for word in _ORDINALS[:9]] + ["thirtieth", "thirty-first"]

_STYLES = (
    "{weekday}, {month} {day}, {year}",
    "{day} {month} {year}",
    "{month:.3} {day}, {year}",
    "the {ordinal} of {month}, {year}",
    "{weekday:.3} {day} {month:.3} {year}",
    "{month} the {ordinal}, {year}",
)

_FIRST, _LAST = datetime.date(1900, 1, 1), datetime.date(2099, 12, 31)


def date_pairs(count: int, seed: int = 0) -> tuple[list[str], list[str]]:
    """`count` different dates: each written out in some style, and as YYYY-MM-DD."""
    generator = random.Random(seed)
    days = generator.sample(range(_FIRST.toordinal(), _LAST.toordinal() + 1), count)
    dates = [datetime.date.fromordinal(day) for day in days]
    written = [
        generator.choice(_STYLES).format(
            weekday=_WEEKDAYS[date.weekday()],
            month=_MONTHS[date.month - 1],
            day=date.day,
            ordinal=_ORDINALS[date.day - 1],
            year=date.year,
        )
        for date in dates
    ]
    return written, [date.isoformat() for date in dates]
