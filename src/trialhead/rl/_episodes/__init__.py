"""An episode as text and tokens: its conversation, its failures and its metrics."""
