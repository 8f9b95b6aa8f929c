"""Everything that is needed only because a stage may come from another library."""
