"""`auto_cast`: the table is in `policy`, and `plan` and `interpreter` apply it."""
