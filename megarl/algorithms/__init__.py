"""Advantage estimators and policy objectives, as pure tensor functions. `megarl/config/methods.py` lists them."""
