"""SQLite evaluates a long but finite aggregate."""

import sqlite3

QUERY = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 1500000000) select sum(i % 7) from n"
print(sqlite3.connect(":memory:").execute(QUERY).fetchone())
