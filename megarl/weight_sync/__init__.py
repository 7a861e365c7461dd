"""Sending the policy's weights to the inference engines."""
