"""A second connection waits, with a huge busy timeout, on a transaction that the same job never committed."""

import sqlite3

a = sqlite3.connect("runs.db")
a.execute("create table runs(id, loss)")
a.execute("insert into runs values (1, 0.5)")  # guilty


def log_metric():
    b = sqlite3.connect("runs.db", timeout=1e6)
    b.execute("insert into runs values (2, 0.4)")  # guilty
    b.commit()


print("logging metric", flush=True)
log_metric()
a.commit()
