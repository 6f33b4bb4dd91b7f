"""Pure decisions: the fold into run state, admission, retries and retention. No I/O and no clock."""
