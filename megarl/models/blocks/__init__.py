"""The blocks that a decoder layer is made of: attention, and a dense or mixture-of-experts MLP. Imports no torch."""
