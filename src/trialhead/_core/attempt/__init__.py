"""One attempt of one job, from launch to exit, as a state machine with no clock and no I/O.

`machine.step` takes one of `stimuli`, changes the `state.LiveAttempt`, and returns events and `effects`.
A Tune trial is an attempt with one rank.
"""
