"""How stages run, and how a bad step is skipped. Start reading at `protocol`."""
