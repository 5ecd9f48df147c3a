"""One long analytic SQLite query computes silently in C."""

import sqlite3

db = sqlite3.connect(":memory:")
print(
    db.execute(
        "with recursive n(i) as (select 1 union all select i+1 from n where i < 2000000000) select sum(i % 7) from n"
    ).fetchone()
)
