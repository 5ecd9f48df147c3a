"""`watch`: any other command, which is followed from outside."""
