"""The model of time. `work.py` says what each kernel does, `costs.py` what that takes, and `clock.py` adds up."""
