"""What to hand out next, how finely and how far ahead. Pure logic, with no I/O and no clock."""
