"""The fast path: a routine step that is quick, where Python's own time is much of the cost.

It serves one optimizer and one backward pass, with nothing sampled or scaled. It only notes what it
hears. At anything unusual it declines, and hands its notes over to the full path. Both give the same
windows, which tests/capture/test_fast_path.py holds.
"""
