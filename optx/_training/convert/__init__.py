"""`convert_state`, which lets a run go on under another transform."""
